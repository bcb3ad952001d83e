//! The system calls that move many datagrams at once.
#![allow(unsafe_code)]

use std::net::{SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;
use std::{array, io, mem, ptr};

use nix::libc;
use nix::sys::socket::{SockaddrLike, SockaddrStorage};
use socket2::SockAddr;

const BATCH: usize = 16;
/// Room for the largest batch of datagrams that the kernel hands over as one.
const SLOT: usize = 1 << 16;

/// One control message, laid out as `CMSG_DATA` and `CMSG_SPACE` expect.
#[repr(C)]
struct Control<T> {
    header: libc::cmsghdr,
    value: T,
}

/// Buffers for receiving. Pages that no datagram has reached cost no memory.
pub struct Inbox {
    buffer: Vec<u8>,
    batches: Vec<DatagramBatch>,
}

/// Datagrams of one sender, back to back in one slot.
struct DatagramBatch {
    from: Option<SocketAddr>,
    length: usize,
    segment: usize,
}

impl Default for Inbox {
    fn default() -> Self {
        Self { buffer: vec![0; BATCH * SLOT], batches: Vec::with_capacity(BATCH) }
    }
}

impl Inbox {
    /// Takes one batch from the socket in place of the last; true if more may be waiting.
    pub fn receive(&mut self, socket: &UdpSocket) -> bool {
        type Parts = (libc::sockaddr_in6, libc::iovec, Control<libc::c_int>);
        // SAFETY: these are plain C structures, for which zero is a valid value.
        let (mut headers, mut parts): ([libc::mmsghdr; BATCH], [Parts; BATCH]) = unsafe { mem::zeroed() };
        let slots = self.buffer.as_chunks_mut::<SLOT>().0.iter_mut();
        for ((header, (name, data, control)), slot) in headers.iter_mut().zip(&mut parts).zip(slots) {
            *data = libc::iovec { iov_base: slot.as_mut_ptr().cast(), iov_len: slot.len() };
            let header = &mut header.msg_hdr;
            (header.msg_namelen, header.msg_name) = (size_of_val(name) as _, ptr::from_mut(name).cast());
            (header.msg_iovlen, header.msg_iov) = (1, data);
            (header.msg_controllen, header.msg_control) = (size_of_val(control) as _, ptr::from_mut(control).cast());
        }
        // SAFETY: each header points to buffers of the stated sizes, which outlive the call.
        let count = unsafe { libc::recvmmsg(socket.as_raw_fd(), headers.as_mut_ptr(), BATCH as _, 0, ptr::null_mut()) };
        self.batches.clear();
        for (header, (name, _, control)) in headers.iter().zip(&parts).take(count.max(0) as usize) {
            // SAFETY: the kernel wrote an address of this length there.
            let from =
                unsafe { SockaddrStorage::from_raw(ptr::from_ref(name).cast(), Some(header.msg_hdr.msg_namelen)) };
            let length = header.msg_len as usize;
            let joined = (control.header.cmsg_level, control.header.cmsg_type) == (libc::SOL_UDP, libc::UDP_GRO);
            let segment = if joined { control.value as usize } else { length };
            self.batches.push(DatagramBatch {
                from: from.as_ref().and_then(plain_address),
                length,
                segment: segment.max(1),
            });
        }
        self.batches.len() == BATCH
    }

    pub fn datagrams(&mut self) -> impl Iterator<Item = (SocketAddr, &mut [u8])> {
        self.batches.iter().zip(self.buffer.as_chunks_mut::<SLOT>().0).flat_map(|(batch, slot)| {
            slot[..batch.length].chunks_mut(batch.segment).filter_map(|datagram| Some((batch.from?, datagram)))
        })
    }
}

/// Without IPv6's scope and flow label, so that it equals the address in a config.
pub fn plain_address(address: &SockaddrStorage) -> Option<SocketAddr> {
    let v4 = address.as_sockaddr_in().map(|v4| (v4.ip(), v4.port()).into());
    v4.or_else(|| address.as_sockaddr_in6().map(|v6| (v6.ip(), v6.port()).into()))
}

/// Sends `bytes`, cut into segments if a size is given, to the first few of `to`, and returns to how many.
/// An error concerns the first address alone.
pub fn send(socket: &UdpSocket, to: &[SocketAddr], bytes: &[u8], segment: Option<u16>) -> io::Result<usize> {
    let names: [Option<SockAddr>; BATCH] = array::from_fn(|index| to.get(index).map(|&address| address.into()));
    // SAFETY: these are plain C structures, for which zero is a valid value.
    let (mut headers, mut control): ([libc::mmsghdr; BATCH], Control<u16>) = unsafe { mem::zeroed() };
    (control.header.cmsg_level, control.header.cmsg_type) = (libc::SOL_UDP, libc::UDP_SEGMENT);
    control.header.cmsg_len = (mem::offset_of!(Control<u16>, value) + size_of::<u16>()) as _;
    control.value = segment.unwrap_or(0);
    let mut data = libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
    for (header, name) in headers.iter_mut().zip(names.iter().flatten()) {
        let header = &mut header.msg_hdr;
        (header.msg_namelen, header.msg_name) = (name.len(), name.as_ptr().cast_mut().cast());
        (header.msg_iovlen, header.msg_iov) = (1, &raw mut data);
        if segment.is_some() {
            (header.msg_controllen, header.msg_control) = (size_of::<Control<u16>>() as _, (&raw mut control).cast());
        }
    }
    // SAFETY: that many headers are filled in, and point to buffers that outlive the call. It only reads those.
    let sent = unsafe { libc::sendmmsg(socket.as_raw_fd(), headers.as_mut_ptr(), to.len().min(BATCH) as _, 0) };
    usize::try_from(sent).map_err(|_| io::Error::last_os_error())
}

/// Has packets sent whole or not at all, whatever size ICMP has suggested: the protocol probes sizes itself.
pub fn forbid_fragments(socket: &impl AsRawFd, ipv4: bool) -> io::Result<()> {
    let (level, option, value) = match ipv4 {
        true => (libc::IPPROTO_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_PROBE),
        false => (libc::IPPROTO_IPV6, libc::IPV6_MTU_DISCOVER, libc::IPV6_PMTUDISC_PROBE),
    };
    // SAFETY: the kernel reads one `c_int`, which outlives the call.
    let result = unsafe {
        libc::setsockopt(socket.as_raw_fd(), level, option, (&raw const value).cast(), size_of_val(&value) as _)
    };
    Ok(nix::errno::Errno::result(result).map(drop)?)
}
