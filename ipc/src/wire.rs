//! One connection's lines. Nothing here blocks, so the blocking and the async client share it.

use std::io::{self, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::Path;

use bytes::{Buf, BytesMut};
use nix::errno::Errno;
use nix::sys::socket::{
    AddressFamily, ControlMessageOwned, MsgFlags, SockFlag, SockType, UnixAddr, connect, recvmsg, send, socket,
};
use serde::de::DeserializeOwned;

use crate::{Error, Farewell, MAX_LINE, Refusal, RefusalKind, Request, Result};

#[derive(Debug)]
pub struct Wire {
    stream: UnixStream,
    /// The last one that came with a line.
    descriptor: Option<OwnedFd>,
    unsent: Vec<u8>,
    received: BytesMut,
    /// This much of `received` holds no newline.
    searched: usize,
    /// Requests without an answer yet. All but the last were given up on, by a timeout or a dropped future.
    unanswered: usize,
}

impl Wire {
    pub fn connect(path: &Path) -> Result<Self> {
        // Non-blocking from the start: a frozen daemon's backlog fills, and a blocking connect would then hang.
        let open = || -> io::Result<UnixStream> {
            let flags = SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC;
            let fd = socket(AddressFamily::Unix, SockType::Stream, flags, None)?;
            connect(fd.as_raw_fd(), &UnixAddr::new(path)?)?;
            Ok(fd.into())
        };
        let stream = open().map_err(|cause| Error::Connect { path: path.into(), cause })?;
        Ok(Self { stream, descriptor: None, unsent: Vec::new(), received: BytesMut::new(), searched: 0, unanswered: 0 })
    }

    /// Queues a request whose answer `try_answer` is to give.
    pub fn ask(&mut self, request: &Request) -> Result<()> {
        self.tell(request)?;
        self.unanswered += 1;
        Ok(())
    }

    /// Queues a request whose answers are read with `try_line`.
    pub fn tell(&mut self, request: &Request) -> Result<()> {
        let line = serde_json::to_vec(request).map_err(Error::Protocol)?;
        if line.len() > MAX_LINE {
            return Err(RefusalKind::TooLarge.because(format!("a request may take {MAX_LINE} bytes at most")).into());
        }
        self.unsent.extend(line);
        self.unsent.push(b'\n');
        self.flush()
    }

    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    fn flush(&mut self) -> Result<()> {
        while self.has_unsent() {
            // The host program may not ignore SIGPIPE.
            match send(self.stream.as_raw_fd(), &self.unsent, MsgFlags::MSG_NOSIGNAL) {
                Ok(sent) => drop(self.unsent.drain(..sent)),
                Err(Errno::EAGAIN) => break,
                // Reading finds the end too, after the line in which the daemon may have said why.
                Err(Errno::EPIPE | Errno::ECONNRESET) => self.unsent.clear(),
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    /// The answer to the last request, or `None` if the socket would block.
    pub fn try_answer<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        while let Some(line) = self.next_line()? {
            self.unanswered = self.unanswered.saturating_sub(1);
            if self.unanswered == 0 {
                return parse(&line).map(Some);
            }
        }
        Ok(None)
    }

    /// The next line, or `None` if the socket would block.
    pub fn try_line<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        self.next_line()?.map(|line| parse(&line)).transpose()
    }

    fn next_line(&mut self) -> Result<Option<BytesMut>> {
        self.flush()?;
        loop {
            if let Some(end) = self.received[self.searched..].iter().position(|&byte| byte == b'\n') {
                let line = self.received.split_to(std::mem::take(&mut self.searched) + end);
                self.received.advance(1);
                return Ok(Some(line));
            }
            self.searched = self.received.len();
            match self.receive() {
                Ok(0) => return Err(Error::Closed),
                Ok(_) => {}
                Err(Errno::EAGAIN) => return Ok(None),
                Err(error) => return Err(error.into()),
            }
        }
    }

    #[allow(unsafe_code)]
    fn receive(&mut self) -> nix::Result<usize> {
        let mut chunk = [0; 16 << 10];
        let mut buffers = [IoSliceMut::new(&mut chunk)];
        let mut control = nix::cmsg_space!(RawFd);
        let flags = MsgFlags::MSG_CMSG_CLOEXEC;
        let message = recvmsg::<()>(self.stream.as_raw_fd(), &mut buffers, Some(&mut control), flags)?;
        for control in message.cmsgs().into_iter().flatten() {
            if let ControlMessageOwned::ScmRights(fds) = control {
                // SAFETY: the kernel has just opened each of these for this process, and nothing else knows them.
                fds.into_iter().for_each(|fd| self.descriptor = Some(unsafe { OwnedFd::from_raw_fd(fd) }));
            }
        }
        let length = message.bytes;
        self.received.extend_from_slice(&chunk[..length]);
        Ok(length)
    }

    pub fn into_stream(self) -> UnixStream {
        self.stream
    }

    pub fn take_descriptor(&mut self) -> io::Result<OwnedFd> {
        self.descriptor.take().ok_or_else(|| io::Error::other("it did not arrive; are too many files open?"))
    }
}

fn parse<T: DeserializeOwned>(line: &[u8]) -> Result<T> {
    if line.starts_with(br#"{"error":"#) {
        return Err(serde_json::from_slice::<Refusal>(line).map_or_else(Error::Protocol, Error::Refused));
    }
    if line.starts_with(br#"{"exit":"#) {
        return Err(serde_json::from_slice(line).map_or_else(Error::Protocol, |Farewell { exit }| Error::Exited(exit)));
    }
    serde_json::from_slice(line).map_err(Error::Protocol)
}

impl AsFd for Wire {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}
