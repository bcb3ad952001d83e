//! What follows the inputs of a node, in the one order that is safe. The daemon and the simulator both run this.

use totem::{BootTime, Transmit};

use crate::{Event, Exit, Node, Status, Write};

/// The most batches of packets in one step, so that sending starves neither the inputs nor the timer.
const TRANSMITS_PER_STEP: usize = 256;

/// The clock, clients, disk and network around a node.
pub trait Environment {
    /// Why a step was cut short. The next step goes on from there.
    type Interrupt;

    fn node(&mut self) -> &mut Node;
    /// It never goes back.
    fn now(&mut self) -> BootTime;
    /// Shows local clients the status, and then tells them the events that led to it.
    fn publish(&mut self, status: Status, events: Vec<Event>) -> Result<(), Self::Interrupt>;
    /// Begins a write, whose end is for `Node::handle_written`.
    fn write(&mut self, write: Write) -> Result<(), Self::Interrupt>;
    fn send(&mut self, transmit: &Transmit) -> Result<(), Self::Interrupt>;
    /// Takes the deliveries of `Node::order` to the members of groups.
    fn deliver(&mut self) -> Result<(), Self::Interrupt>;
}

/// When the next step is due.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    /// As soon as the inputs that are ready have been handled, since there is more to send.
    Now,
    /// After the next input, or at `Node::deadline`.
    Wait,
    /// Never; the last packets are sent.
    Exit(Exit),
}

#[derive(Default)]
pub struct Driver {
    transmit: Transmit,
    exit: Option<Exit>,
}

impl Driver {
    /// To be called after each batch of inputs, and at `Node::deadline`.
    pub fn step<E: Environment>(&mut self, env: &mut E) -> Result<Next, E::Interrupt> {
        // The timer comes after the inputs, so that an answer that has arrived is not taken for silence.
        let now = env.now();
        if now >= env.node().deadline_besides_messages() {
            env.node().handle_timeout(now);
        }
        // Clients come before peers: a peer must never learn of a step that local clients could still contradict.
        if env.node().take_news() {
            self.publish(env)?;
        }
        if let Some(write) = env.node().poll_write() {
            env.write(write)?;
        }
        let sent_all = self.send(env)?;
        env.deliver()?;
        Ok(if sent_all { self.exit.map_or(Next::Wait, Next::Exit) } else { Next::Now })
    }

    fn publish<E: Environment>(&mut self, env: &mut E) -> Result<(), E::Interrupt> {
        let now = env.now();
        let node = env.node();
        let events: Vec<Event> = std::iter::from_fn(|| node.poll_event()).collect();
        for event in &events {
            if let Event::Exit(exit) = event {
                self.exit = Some(*exit);
            }
        }
        let status = node.status(now);
        env.publish(status, events)
    }

    /// Sends what is ready, and only then orders more group messages. Returns whether nothing is left of either.
    fn send<E: Environment>(&mut self, env: &mut E) -> Result<bool, E::Interrupt> {
        let mut sent = 0;
        while sent < TRANSMITS_PER_STEP {
            let now = env.now();
            if env.node().poll_transmit(now, &mut self.transmit) {
                // On the representative, a local sender need not wait while its message goes to every other node.
                if sent == 0 && env.node().order().delivers_own() {
                    env.deliver()?;
                }
                env.send(&self.transmit)?;
                sent += 1;
            } else if !env.node().advance_order(now) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
