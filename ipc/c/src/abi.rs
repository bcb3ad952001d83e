//! The border with C, and all of this crate's `unsafe`.
//!
//! The types here are the raw pointers that C passes in. Each is sound as long as the C caller keeps the contract in
//! corosync's header, such as passing a buffer of the length that it states, and each checks for null.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_void};
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{ptr, slice};

use nix::libc;

use crate::code::{Code, Result};

/// Exports functions that give a `cs_error_t`.
macro_rules! export {
    ($($(#[$doc:meta])* fn $name:ident($($argument:ident: $type:ty),* $(,)?) -> Result $body:block)*) => {$(
        $(#[$doc])*
        #[allow(unsafe_code)]
        #[unsafe(no_mangle)]
        pub extern "C" fn $name($($argument: $type),*) -> $crate::code::Code {
            #[deny(unsafe_code)]
            fn body($($argument: $type),*) -> $crate::code::Result $body
            if $crate::lock::is_held_by_this_thread() {
                return $crate::code::Code::Busy;
            }
            $crate::abi::guard(|| body($($argument),*))
        }
    )*};
}

/// No panic may unwind into C.
#[inline]
pub(crate) fn guard(call: impl FnOnce() -> Result) -> Code {
    catch_unwind(AssertUnwindSafe(call)).unwrap_or(Err(Code::Library)).err().unwrap_or(Code::Ok)
}

#[unsafe(no_mangle)]
pub extern "C" fn cs_strerror(number: u32) -> *const c_char {
    Code::describe(number).as_ptr()
}

#[unsafe(no_mangle)]
pub extern "C" fn qb_to_cs_error(result: i32) -> Code {
    Code::from_qb(result)
}

#[unsafe(no_mangle)]
pub extern "C" fn hdb_error_to_cs(result: i32) -> Code {
    Code::from_hdb(result)
}

/// A `void *` that is only ever handed back.
pub type Context = usize;
pub type Handle = u64;

/// Where a result goes.
pub type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

/// A pointer that must not be null.
pub(crate) fn given<T>(pointer: Option<T>) -> Result<T> {
    pointer.ok_or(Code::InvalidParam)
}

pub(crate) fn put<T>(out: Out<T>, value: T) -> Result {
    given(out)?.write(value);
    Ok(())
}

/// A `const char *`.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Text<'a>(*const c_char, PhantomData<&'a CStr>);

impl<'a> From<&'a CStr> for Text<'a> {
    fn from(text: &'a CStr) -> Self {
        Self(text.as_ptr(), PhantomData)
    }
}

impl<'a> Text<'a> {
    pub(crate) fn bytes(self) -> Option<&'a [u8]> {
        // SAFETY: the caller passed a string that ends in NUL.
        (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) }.to_bytes())
    }

    pub(crate) fn lossy(self) -> Option<String> {
        self.bytes().map(|bytes| String::from_utf8_lossy(bytes).into_owned())
    }
}

/// An array to read, whose length comes in another argument.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Items<'a, T>(*const T, PhantomData<&'a [T]>);

impl<'a, T> From<&'a [T]> for Items<'a, T> {
    fn from(items: &'a [T]) -> Self {
        Self(items.as_ptr(), PhantomData)
    }
}

impl<'a, T> Items<'a, T> {
    /// `len` must be the length that the caller stated.
    pub(crate) fn take(&self, len: usize) -> Result<&'a [T]> {
        match len {
            0 => Ok(&[]),
            _ if self.0.is_null() || len > isize::MAX as usize / size_of::<T>() => Err(Code::InvalidParam),
            // SAFETY: the caller passed that many items, and leaves them alone during the call.
            _ => Ok(unsafe { slice::from_raw_parts(self.0, len) }),
        }
    }

    pub(crate) fn address(&self) -> usize {
        self.0.addr()
    }
}

/// An array to fill, whose length comes in another argument or is fixed by the header.
#[repr(transparent)]
pub struct Room<'a, T>(*mut T, PhantomData<&'a mut [T]>);

impl<'a, T> From<&'a mut [T]> for Room<'a, T> {
    fn from(room: &'a mut [T]) -> Self {
        Self(room.as_mut_ptr(), PhantomData)
    }
}

impl<T: Copy> Room<'_, T> {
    pub(crate) fn is_null(&self) -> bool {
        self.0.is_null()
    }

    /// `capacity` must be the length that the caller stated, or that the header demands.
    pub(crate) fn fill(self, capacity: usize, items: &[T]) -> Result {
        if self.0.is_null() || items.len() > capacity {
            return Err(Code::InvalidParam);
        }
        // SAFETY: the caller passed room for `capacity` items, which cannot overlap this library's own.
        unsafe { ptr::copy_nonoverlapping(items.as_ptr(), self.0, items.len()) };
        Ok(())
    }
}

/// A copy that the caller is to `free`.
pub(crate) fn malloc_copy<T: Copy>(items: &[T]) -> Result<*mut T> {
    // SAFETY: any size may be asked for.
    let copy = unsafe { libc::malloc(size_of_val(items).max(1)) }.cast();
    Room(copy, PhantomData).fill(items.len(), items).map_err(|_| Code::NoMemory)?;
    Ok(copy)
}

pub(crate) fn at_exit(hook: extern "C" fn()) {
    // SAFETY: the hook's code stays mapped, as this library is never unloaded.
    unsafe { libc::atexit(hook) };
}

/// Bytes that C may take for any struct.
pub(crate) struct Aligned {
    words: Vec<u128>,
    len: usize,
}

impl Aligned {
    pub fn zeroed(len: usize) -> Self {
        Self { words: vec![0; len / size_of::<u128>() + 1], len }
    }

    pub fn copy_of(bytes: &[u8]) -> Self {
        let mut copy = Self::zeroed(bytes.len());
        copy.bytes().copy_from_slice(bytes);
        copy
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the words hold at least `len` bytes, and any bytes make a valid word.
        unsafe { slice::from_raw_parts_mut(self.words.as_mut_ptr().cast(), self.len) }
    }
}

/// A pointer to one of several structs; another argument says which.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Variant<'a>(*const c_void, PhantomData<&'a ()>);

impl<'a> Variant<'a> {
    /// `T` must be the struct that the caller named.
    pub(crate) fn as_struct<T>(self) -> Option<&'a T> {
        // SAFETY: the caller passed such a struct, and leaves it alone during the call.
        unsafe { self.0.cast::<T>().as_ref() }
    }
}

/// A pointer to the size of a [`Room`], through which the size of the result goes back.
#[repr(transparent)]
pub struct Length<'a, T>(Out<'a, T>);

impl<'a, T> From<&'a mut T> for Length<'a, T> {
    fn from(length: &'a mut T) -> Self {
        // SAFETY: the layout is the same, and `set` writes only whole values.
        Self(unsafe { ptr::from_mut(length).cast::<MaybeUninit<T>>().as_mut() })
    }
}

impl<T: Copy> Length<'_, T> {
    /// Only for a call that came with room.
    pub(crate) fn stated(&self) -> Result<T> {
        // SAFETY: a caller that passes room must state its size.
        Ok(unsafe { given(self.0.as_deref())?.assume_init() })
    }

    pub(crate) fn set(self, length: T) {
        self.0.map(|out| out.write(length));
    }
}

/// The part of an array in a struct that the caller's own length field covers.
pub(crate) fn set_by_caller(bytes: &[MaybeUninit<u8>]) -> &[u8] {
    // SAFETY: the caller has set as many bytes as it states.
    unsafe { bytes.assume_init_ref() }
}
