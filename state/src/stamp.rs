//! Tells a state file from a copy of it, by what the file system gave the file when it was created.
//!
//! A rename, a change of owner, a reboot and a remount keep both the birth time and the inode number. The device
//! number is left out, as a reboot may change it. A snapshot of the whole disk keeps everything, and goes unnoticed.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, SystemTime};

use nix::sys::statfs::{self, FsType};

/// These keep inode numbers on disk, or for as long as the file exists. Others may make them up at each mount.
const STABLE_INODES: [FsType; 7] = [
    statfs::EXT4_SUPER_MAGIC,
    statfs::XFS_SUPER_MAGIC,
    statfs::BTRFS_SUPER_MAGIC,
    statfs::F2FS_SUPER_MAGIC,
    statfs::TMPFS_MAGIC,
    statfs::NFS_SUPER_MAGIC,
    ZFS,
];
/// These round times, and keep them in a time zone that is chosen at each mount.
const UNSTABLE_TIMES: [FsType; 2] = [statfs::MSDOS_SUPER_MAGIC, EXFAT];
const ZFS: FsType = FsType(0x2fc1_2fc1);
const EXFAT: FsType = FsType(0x2011_bab0);

/// 0 if the file system cannot tell.
pub fn of(file: &File) -> io::Result<u64> {
    let metadata = file.metadata()?;
    let born = metadata.created().ok().and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok());
    Ok(stamp(statfs::fstatfs(file)?.filesystem_type(), metadata.ino(), born))
}

fn stamp(kind: FsType, inode: u64, born: Option<Duration>) -> u64 {
    let inode = if STABLE_INODES.contains(&kind) { inode } else { 0 };
    let born = born.filter(|_| !UNSTABLE_TIMES.contains(&kind)).map_or(0, |born| born.as_nanos() as u64);
    match [inode, born] {
        [0, 0] => 0,
        parts => totem::fingerprint(parts.map(u64::to_le_bytes).as_flattened()).max(1),
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn only_what_outlasts_a_remount_counts() {
        let [early, late] = [1, 2].map(|seconds| Some(Duration::from_secs(seconds)));
        let (ext4, fuse) = (statfs::EXT4_SUPER_MAGIC, statfs::FUSE_SUPER_MAGIC);
        assert_ne!(stamp(ext4, 7, early), stamp(ext4, 7, late), "inodes are used again");
        assert_ne!(stamp(ext4, 7, None), stamp(ext4, 8, None));
        assert_eq!(stamp(fuse, 7, early), stamp(fuse, 8, early));
        assert_ne!(stamp(fuse, 7, early), stamp(fuse, 7, late));
        assert_eq!([stamp(fuse, 7, None), stamp(EXFAT, 7, early)], [0, 0]);
    }

    #[test]
    fn a_copy_differs_and_a_rename_or_a_write_does_not() {
        let folder = tempfile::tempdir().unwrap();
        let [first, renamed, copy] = ["a", "b", "c"].map(|name| folder.path().join(name));
        let stamp = of(&File::create(&first).unwrap()).unwrap();
        fs::rename(&first, &renamed).unwrap();
        fs::write(&renamed, "more").unwrap();
        fs::copy(&renamed, &copy).unwrap();
        assert_eq!(of(&File::open(&renamed).unwrap()).unwrap(), stamp);
        assert!(stamp == 0 || of(&File::open(&copy).unwrap()).unwrap() != stamp);
    }
}
