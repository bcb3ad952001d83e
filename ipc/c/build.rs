//! Declares corosync's symbol versions. GNU ld refuses a second version script beside rustc's own, so this links with
//! lld: the one that comes with a toolchain from rustup, or else the system's.

use std::env;
use std::error::Error;
use std::process::Command;

fn main() -> Result<(), Box<dyn Error>> {
    let sysroot = String::from_utf8(Command::new(env::var("RUSTC")?).args(["--print", "sysroot"]).output()?.stdout)?;
    let (host, folder) = (env::var("HOST")?, env::var("CARGO_MANIFEST_DIR")?);
    println!("cargo::rerun-if-changed=versions.map");
    println!("cargo::rustc-link-arg-cdylib=-B{}/lib/rustlib/{host}/bin/gcc-ld", sysroot.trim_end());
    println!("cargo::rustc-link-arg-cdylib=-fuse-ld=lld");
    println!("cargo::rustc-link-arg-cdylib=-Wl,--version-script={folder}/versions.map");
    // Its threads may outlive a dlclose.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    Ok(())
}
