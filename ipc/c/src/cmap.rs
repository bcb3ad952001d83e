//! libcmap.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::{ptr, vec};

use quorumd_ipc::corosync::{
    self, Ask, Entry, KeyChange, Kind, MAX_KEY, MAX_VALUE, Map, Notice, Number, Topic, Value, is_key,
};

use crate::abi::{Aligned, Context, Handle, Items, Length, Out, Room, Text, given, malloc_copy, put};
use crate::code::{Code, Result};
use crate::daemon::Daemon;
use crate::feed::{Feed, Running};
use crate::handle::{Instances, Service, Table};

const MAP_STATS: u32 = 1;
const CLEAR_STATS: &str = "stats.clear.";
const TRACK_DELETE: i32 = 1;
const TRACK_MODIFY: i32 = 2;
const TRACK_ADD: i32 = 4;
const TRACK_PREFIX: i32 = 8;

#[repr(C)]
pub struct NotifyValue {
    pub kind: u32,
    pub len: usize,
    pub data: *const u8,
}

pub type Notify = extern "C" fn(Handle, Handle, i32, *const u8, NotifyValue, NotifyValue, Context);

struct Track {
    key: String,
    flags: i32,
    /// The map's revision when the track began.
    since: u64,
    notify: Notify,
    user_data: Context,
}

impl Track {
    fn covers(&self, change: &KeyChange) -> bool {
        let named =
            if self.flags & TRACK_PREFIX == 0 { change.key == self.key } else { change.key.starts_with(&self.key) };
        named && self.flags & event_flag(change) != 0 && change.revision > self.since
    }
}

fn event_flag(change: &KeyChange) -> i32 {
    match (&change.old, &change.new) {
        (None, _) => TRACK_ADD,
        (_, None) => TRACK_DELETE,
        _ => TRACK_MODIFY,
    }
}

/// A change, and the track that it is for.
type Event = (Handle, Arc<KeyChange>);

struct Cmap {
    daemon: Daemon,
    map: Map,
    iterators: Table<vec::IntoIter<Entry>>,
    tracks: Arc<Table<Track>>,
    feed: Feed<Event, u64>,
}

static ALL: Instances<Cmap> = Instances::new();

impl Cmap {
    fn running(&self) -> Result<Running<'_, Event, u64>> {
        let tracks = self.tracks.clone();
        self.feed.listen(&self.daemon, move |notice, mailbox| {
            let Notice::Key(change) = notice else { return };
            let change = Arc::new(change);
            for (track, _) in tracks.items().iter().filter(|(_, track)| track.covers(&change)) {
                mailbox.push((*track, change.clone()));
            }
        })
    }
}

impl Service for Cmap {
    fn fd(&self) -> Result<BorrowedFd<'_>> {
        Ok(self.running()?.fd())
    }

    fn deliver(&self, handle: Handle) -> Result<bool> {
        let Some((track, change)) = self.running()?.take()? else { return Ok(false) };
        // A track that was deleted meanwhile gets no more calls.
        if let Ok((notify, user_data)) = self.tracks.with(track, |track| (track.notify, track.user_data)) {
            // The stats map gives a deleted key's value as the new one too, and corosync-notifyd prints that.
            let new = if self.map == Map::Stats && change.new.is_none() { &change.old } else { &change.new };
            let mut copies =
                [new, &change.old].map(|value| value.as_ref().map(|it| (it.kind, Aligned::copy_of(&it.bytes))));
            let [new, old] = copies.each_mut().map(|copy| match copy {
                Some((kind, copy)) => {
                    NotifyValue { kind: *kind as u32, len: copy.bytes().len(), data: copy.bytes().as_ptr() }
                }
                None => NotifyValue { kind: 0, len: 0, data: ptr::null() },
            });
            let key = Value::text(&change.key).bytes;
            notify(handle, track, event_flag(&change), key.as_ptr(), new, old, user_data);
        }
        Ok(true)
    }

    fn close(&self) {
        self.feed.close();
    }
}

fn key_name(key: Text) -> Result<String> {
    Some(given(key.lossy())?).filter(|key| key.len() <= MAX_KEY).ok_or(Code::NameTooLong)
}

fn get(handle: Handle, key: Text) -> Result<Value> {
    let this = ALL.get(handle)?;
    this.daemon.ask::<Option<_>>(Ask::Get { map: this.map, key: key_name(key)? })?.ok_or(Code::NotExist)
}

fn set(handle: Handle, key: Text, value: Value) -> Result {
    let this = ALL.get(handle)?;
    let key = Some(key_name(key)?).filter(|key| is_key(key)).ok_or(Code::NameTooLong)?;
    if this.map == Map::Stats {
        // This stats map holds only present states, so there is no count to clear.
        return if key.starts_with(CLEAR_STATS) { this.daemon.ping() } else { Err(Code::Access) };
    }
    this.daemon.ask(Ask::Set { key, value: given(Some(value).filter(Value::is_well_formed))? })
}

fn change_existing(handle: Handle, ask: Ask) -> Result {
    let this = ALL.get(handle)?;
    if this.map == Map::Stats {
        return Err(Code::Access);
    }
    this.daemon.ask::<bool>(ask)?.then_some(()).ok_or(Code::NotExist)
}

macro_rules! numbers {
    ($($type:ty: $get:ident $set:ident,)*) => {$(
        export!(
            fn $get(handle: Handle, key: Text, number: Out<$type>) -> Result {
                put(number, given(Number::from_value(&get(handle, key)?))?)
            }

            fn $set(handle: Handle, key: Text, number: $type) -> Result {
                set(handle, key, number.into())
            }
        );
    )*};
}

numbers! {
    i8: cmap_get_int8 cmap_set_int8,
    u8: cmap_get_uint8 cmap_set_uint8,
    i16: cmap_get_int16 cmap_set_int16,
    u16: cmap_get_uint16 cmap_set_uint16,
    i32: cmap_get_int32 cmap_set_int32,
    u32: cmap_get_uint32 cmap_set_uint32,
    i64: cmap_get_int64 cmap_set_int64,
    u64: cmap_get_uint64 cmap_set_uint64,
    f32: cmap_get_float cmap_set_float,
    f64: cmap_get_double cmap_set_double,
}

fn initialize(handle: Out<Handle>, map: Map) -> Result {
    ALL.initialize(handle, 0, || {
        let daemon = Daemon::greet(corosync::Service::Cmap)?;
        Ok(Cmap { daemon, map, iterators: Table::new(), tracks: Table::new().into(), feed: Feed::new() })
    })
}

export!(
    fn cmap_initialize(handle: Out<Handle>) -> Result {
        initialize(handle, Map::Main)
    }

    fn cmap_initialize_map(handle: Out<Handle>, map: u32) -> Result {
        match map {
            0 => initialize(handle, Map::Main),
            MAP_STATS => initialize(handle, Map::Stats),
            _ => Err(Code::NotExist),
        }
    }

    fn cmap_finalize(handle: Handle) -> Result {
        ALL.finalize(handle)
    }

    fn cmap_fd_get(handle: Handle, fd: Out<i32>) -> Result {
        ALL.fd_get(handle, fd)
    }

    fn cmap_dispatch(handle: Handle, how: u32) -> Result {
        ALL.dispatch(handle, how)
    }

    fn cmap_context_get(handle: Handle, context: Out<Context>) -> Result {
        ALL.context_get(handle, context)
    }

    fn cmap_context_set(handle: Handle, context: Context) -> Result {
        ALL.context_set(handle, context)
    }

    /// With no `room`, `len` may be uninitialised.
    fn cmap_get(handle: Handle, key: Text, room: Room<u8>, len: Length<usize>, kind: Out<u32>) -> Result {
        let value = get(handle, key)?;
        if !room.is_null() {
            room.fill(len.stated()?, &value.bytes)?;
        }
        len.set(value.bytes.len());
        kind.map(|kind| kind.write(value.kind as u32));
        Ok(())
    }

    fn cmap_get_string(handle: Handle, key: Text, text: Out<*mut u8>) -> Result {
        let value = given(Some(get(handle, key)?).filter(|value| value.kind == Kind::Text))?;
        given(text)?.write(malloc_copy(&value.bytes)?);
        Ok(())
    }

    fn cmap_set(handle: Handle, key: Text, data: Items<u8>, len: usize, kind: u32) -> Result {
        // One byte over the limit is enough to be refused.
        let bytes = data.take(len.min(MAX_VALUE + 1))?;
        match given(Kind::from_number(kind))? {
            Kind::Text => set(handle, key, Value::text(bytes)),
            kind => set(handle, key, Value { kind, bytes: bytes.into() }),
        }
    }

    fn cmap_set_string(handle: Handle, key: Text, text: Text) -> Result {
        set(handle, key, Value::text(given(text.bytes())?))
    }

    fn cmap_delete(handle: Handle, key: Text) -> Result {
        change_existing(handle, Ask::Delete { key: key_name(key)? })
    }

    fn cmap_inc(handle: Handle, key: Text) -> Result {
        change_existing(handle, Ask::Step { key: key_name(key)?, by: 1 })
    }

    fn cmap_dec(handle: Handle, key: Text) -> Result {
        change_existing(handle, Ask::Step { key: key_name(key)?, by: -1 })
    }

    fn cmap_iter_init(handle: Handle, prefix: Text, iterator: Out<Handle>) -> Result {
        let (this, iterator) = (ALL.get(handle)?, given(iterator)?);
        let entries: Vec<_> = this.daemon.ask(Ask::Keys { map: this.map, prefix: prefix_name(prefix)? })?;
        put(Some(iterator), this.iterators.insert(entries.into_iter()))
    }

    fn cmap_iter_next(handle: Handle, iterator: Handle, key: Room<u8>, len: Out<usize>, kind: Out<u32>) -> Result {
        let entry = ALL.get(handle)?.iterators.with(iterator, Iterator::next)?.ok_or(Code::NoSections)?;
        key.fill(MAX_KEY + 1, &Value::text(&entry.key).bytes)?;
        len.map(|len| len.write(entry.len));
        kind.map(|kind| kind.write(entry.kind as u32));
        Ok(())
    }

    fn cmap_iter_finalize(handle: Handle, iterator: Handle) -> Result {
        ALL.get(handle)?.iterators.remove(iterator).map(drop)
    }

    fn cmap_track_add(
        handle: Handle,
        key: Text,
        flags: i32,
        notify: Option<Notify>,
        user_data: Context,
        track: Out<Handle>,
    ) -> Result {
        let (this, key, notify, track) = (ALL.get(handle)?, prefix_name(key)?, given(notify)?, given(track)?);
        if flags & !(TRACK_ADD | TRACK_DELETE | TRACK_MODIFY | TRACK_PREFIX) != 0 {
            return Err(Code::InvalidParam);
        }
        let topic = Some(Topic::Keys(this.map));
        let since = this.daemon.ask(Ask::Subscribe { listener: *this.running()?.kept, topic })?;
        let flags = if key.is_empty() { flags | TRACK_PREFIX } else { flags };
        put(Some(track), this.tracks.insert(Track { key, flags, since, notify, user_data }))
    }

    fn cmap_track_delete(handle: Handle, track: Handle) -> Result {
        ALL.get(handle)?.tracks.remove(track).map(drop)
    }
);

/// Null stands for all keys.
fn prefix_name(prefix: Text) -> Result<String> {
    if prefix.bytes().is_some() { key_name(prefix) } else { Ok(String::new()) }
}
