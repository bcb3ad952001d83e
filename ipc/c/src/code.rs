//! `cs_error_t`.

use std::ffi::CStr;
use std::io::ErrorKind;

use nix::errno::Errno;
use quorumd_ipc::{Error, RefusalKind};

pub type Result<T = ()> = std::result::Result<T, Code>;

macro_rules! codes {
    ($($name:ident = $number:literal $text:literal,)*) => {
        #[repr(u32)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Code {
            $($name = $number,)*
        }

        impl Code {
            pub(crate) fn describe(number: u32) -> &'static CStr {
                match number {
                    $($number => $text,)*
                    _ => c"unknown error",
                }
            }
        }
    };
}

codes! {
    Ok = 1 c"success",
    Library = 2 c"CS_ERR_LIBRARY",
    Version = 3 c"CS_ERR_VERSION",
    Init = 4 c"CS_ERR_INIT",
    Timeout = 5 c"CS_ERR_TIMEOUT",
    TryAgain = 6 c"CS_ERR_TRY_AGAIN",
    InvalidParam = 7 c"CS_ERR_INVALID_PARAM",
    NoMemory = 8 c"CS_ERR_NO_MEMORY",
    BadHandle = 9 c"CS_ERR_BAD_HANDLE",
    Busy = 10 c"CS_ERR_BUSY",
    Access = 11 c"CS_ERR_ACCESS",
    NotExist = 12 c"CS_ERR_NOT_EXIST",
    NameTooLong = 13 c"CS_ERR_NAME_TOO_LONG",
    Exist = 14 c"CS_ERR_EXIST",
    NoSpace = 15 c"CS_ERR_NO_SPACE",
    Interrupt = 16 c"CS_ERR_INTERRUPT",
    NameNotFound = 17 c"CS_ERR_NAME_NOT_FOUND",
    NoResources = 18 c"CS_ERR_NO_RESOURCES",
    NotSupported = 19 c"CS_ERR_NOT_SUPPORTED",
    BadOperation = 20 c"CS_ERR_BAD_OPERATION",
    FailedOperation = 21 c"CS_ERR_FAILED_OPERATION",
    MessageError = 22 c"CS_ERR_MESSAGE_ERROR",
    QueueFull = 23 c"CS_ERR_QUEUE_FULL",
    QueueNotAvailable = 24 c"CS_ERR_QUEUE_NOT_AVAILABLE",
    BadFlags = 25 c"CS_ERR_BAD_FLAGS",
    TooBig = 26 c"CS_ERR_TOO_BIG",
    NoSections = 27 c"CS_ERR_NO_SECTIONS",
    ContextNotFound = 28 c"CS_ERR_CONTEXT_NOT_FOUND",
    TooManyGroups = 30 c"CS_ERR_TOO_MANY_GROUPS",
    Security = 100 c"CS_ERR_SECURITY",
}

impl Code {
    /// libqb gives a negative errno for a failure.
    pub(crate) fn from_qb(result: i32) -> Self {
        match Errno::from_raw(result.saturating_neg()) {
            _ if result >= 0 => Self::Ok,
            Errno::EAGAIN | Errno::ENOMSG | Errno::ENOBUFS | Errno::ETIMEDOUT => Self::TryAgain,
            Errno::ENOENT | Errno::ENODEV => Self::NotExist,
            Errno::E2BIG | Errno::EMSGSIZE => Self::TooBig,
            Errno::ENOSYS | Errno::EOPNOTSUPP => Self::NotSupported,
            Errno::EACCES => Self::Access,
            Errno::EBADE => Self::FailedOperation,
            Errno::EBADF => Self::BadHandle,
            Errno::EBADMSG => Self::MessageError,
            Errno::EBUSY => Self::Busy,
            Errno::EEXIST => Self::Exist,
            Errno::EINTR => Self::Interrupt,
            Errno::EINVAL => Self::InvalidParam,
            Errno::ENOMEM => Self::NoMemory,
            Errno::ENOSPC => Self::NoSpace,
            Errno::EOVERFLOW => Self::NameTooLong,
            Errno::ETIME => Self::Timeout,
            _ => Self::Library,
        }
    }

    pub(crate) fn from_hdb(result: i32) -> Self {
        match Errno::from_raw(result.saturating_neg()) {
            _ if result == 0 => Self::Ok,
            Errno::EACCES | Errno::EBADF | Errno::ENOMEM => Self::from_qb(result),
            Errno::EMFILE => Self::NoResources,
            _ => Self::Library,
        }
    }
}

impl From<Error> for Code {
    fn from(error: Error) -> Self {
        match error {
            Error::Connect { cause, .. } if cause.kind() == ErrorKind::PermissionDenied => Self::Access,
            Error::Connect { cause, .. } if cause.kind() == ErrorKind::WouldBlock => Self::TryAgain,
            Error::Timeout(_) => Self::Timeout,
            Error::Full => Self::TryAgain,
            Error::Left => Self::NotExist,
            Error::Refused(refusal) => match refusal.kind {
                RefusalKind::Denied => Self::Access,
                RefusalKind::Busy => Self::TryAgain,
                RefusalKind::Invalid | RefusalKind::WouldLoseQuorum => Self::InvalidParam,
                RefusalKind::Conflict | RefusalKind::InProgress => Self::Exist,
                RefusalKind::TooLarge => Self::TooBig,
                RefusalKind::NoQuorum => Self::FailedOperation,
                RefusalKind::Unknown => Self::Timeout,
                RefusalKind::TooSlow => Self::Library,
            },
            _ => Self::Library,
        }
    }
}
