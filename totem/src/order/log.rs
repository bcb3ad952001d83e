//! A ring's log: the one byte stream that all members read. It opens with the plan, and goes on with runs of the
//! members' own streams. A record takes its place in the agreed order where its last byte stands.

use std::collections::BTreeMap;

use bytes::{Buf, BufMut};

use super::record::{Excerpt, HELLO_LEN, Hello, Record};
use crate::NodeId;
use crate::stream::StreamBuffer;

/// The sender's id, or zero for the plan, and the length.
pub const RUN_HEAD: usize = 8;

pub enum Entry {
    /// The hellos that were not empty.
    Plan(Vec<(NodeId, Hello)>),
    Record(NodeId, Record),
}

#[derive(Default)]
pub struct Log {
    /// Kept until every member has it, as it may be needed to level them.
    pub buffer: StreamBuffer,
    read: u64,
    /// Each sender's bytes that do not yet make a whole record.
    streams: BTreeMap<NodeId, StreamBuffer>,
    /// The sender whose stream grew last.
    growing: Option<NodeId>,
}

impl Log {
    pub fn write_plan(&mut self, hellos: &[(NodeId, Hello)]) {
        let mut body = Vec::new();
        for (node, hello) in hellos {
            body.put_u32_le(node.get());
            hello.write(&mut body);
        }
        self.write_head(0, body.len() as u64);
        self.buffer.push(body.into());
    }

    /// Moves the first `len` bytes of `stream` here.
    pub fn write_run(&mut self, sender: NodeId, stream: &mut StreamBuffer, len: u64) {
        self.write_head(sender.get(), len);
        self.buffer.pull(stream, len);
    }

    fn write_head(&mut self, sender: u32, len: u64) {
        self.buffer.push([sender, len as u32].map(u32::to_le_bytes).concat().into());
    }

    /// How far this sender's stream has been read from the log.
    pub fn read_of(&self, sender: NodeId) -> u64 {
        let before_any = if self.read == 0 { 0 } else { HELLO_LEN as u64 };
        self.streams.get(&sender).map_or(before_any, StreamBuffer::end)
    }

    pub fn forget_before(&mut self, stable: u64) {
        self.buffer.trim(stable.min(self.read));
    }

    /// Continues a sender's stream outside the log, after the ring has ended.
    pub fn add_rest(&mut self, sender: NodeId, rest: &Excerpt) {
        Self::stream(&mut self.streams, sender).splice(rest.offset, &rest.parts);
        self.growing = Some(sender);
    }

    fn stream(streams: &mut BTreeMap<NodeId, StreamBuffer>, sender: NodeId) -> &mut StreamBuffer {
        streams.entry(sender).or_insert_with(|| StreamBuffer::starting_at(HELLO_LEN as u64))
    }

    pub fn next_entry(&mut self) -> Option<Entry> {
        loop {
            if let Some(sender) = self.growing.take()
                && let Some(record) = Record::take(Self::stream(&mut self.streams, sender))
            {
                self.growing = Some(sender);
                return Some(Entry::Record(sender, record));
            }
            let head = self.buffer.array::<RUN_HEAD>(self.read)?;
            let mut head = &head[..];
            let (sender, start) = (NodeId::new(head.get_u32_le()), self.read + RUN_HEAD as u64);
            self.read = Some(start + u64::from(head.get_u32_le())).filter(|end| *end <= self.buffer.end())?;
            let Some(sender) = sender else {
                let mut body = Vec::new();
                self.buffer.copy(start..self.read, &mut body);
                return Some(Entry::Plan(body.chunks(4 + HELLO_LEN).filter_map(read_hello).collect()));
            };
            Self::stream(&mut self.streams, sender).extend(self.buffer.slices(start..self.read));
            self.growing = Some(sender);
        }
    }
}

fn read_hello(mut bytes: &[u8]) -> Option<(NodeId, Hello)> {
    Some((NodeId::new(bytes.try_get_u32_le().ok()?)?, Hello::read(bytes.try_into().ok()?)))
}
