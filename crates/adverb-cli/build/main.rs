//! Builds the libraries that the program carries inside it: the core, and the stubs over it.

mod stubs;

use std::collections::BTreeSet;
use std::error::Error;
use std::fmt::Write;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use adverb_abi::symbols::{CORE, LIBRARIES, PREFIX};
use object::elf::FileHeader64;
use object::read::elf::ElfFile;
use object::{Endianness, Object};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result<()> {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    fs::copy(build_core(&out)?, out.join(CORE))?;
    let entry_points = entry_points(&out.join(CORE))?;
    // The core has an `open` too, so this must be loaded first.
    let mut files = vec![stubs::build_stock(&out)?, CORE.to_owned()];
    for library in LIBRARIES {
        files.extend(stubs::build(&library, &entry_points, &out)?);
    }
    fs::write(out.join("entry_points.txt"), Vec::from_iter(entry_points).join("\n"))?;
    Ok(fs::write(out.join("bundle.rs"), bundle(&files, &out)?)?)
}

/// Cargo cannot give a binary a shared library as a dependency, so a second cargo builds it.
fn build_core(out: &Path) -> Result<PathBuf> {
    // It lies beside the outer build's own output, so that checks, lints and tests all share it.
    let directory = out.ancestors().nth(3).ok_or("OUT_DIR is too shallow")?.join("preload");
    let profile = if env::var("PROFILE")? == "release" { "release" } else { "preload" };
    let target = env::var("TARGET")?;
    let mut cargo = Command::new(env::var("CARGO")?);
    cargo.args(["rustc", "--locked", "--package=adverb-preload", "--lib", "--crate-type=cdylib"]);
    cargo.args(["--profile", profile, "--target", &target]).arg("--target-dir").arg(&directory);
    // The library starts a thread, so it must never be unloaded.
    cargo.args(["--", &format!("-Clink-arg=-Wl,-soname,{CORE},-z,nodelete")]);
    cargo.env("CARGO_BUILD_BUILD_DIR", &directory).env_remove("RUSTC_WORKSPACE_WRAPPER");
    run(&mut cargo)?;
    let library = directory.join(target).join(profile).join("libadverb_preload.so");
    watch(&fs::read_to_string(library.with_extension("d"))?);
    Ok(library)
}

/// Reruns this script when a source that `rule` lists changes, or the manifest above one.
fn watch(rule: &str) {
    let rule = rule.replace("\\ ", "\0");
    let sources: Vec<PathBuf> =
        rule.split_whitespace().skip(1).map(|path| path.replace('\0', " ").into()).collect();
    let manifests = sources.iter().flat_map(|source| source.ancestors());
    let manifests = manifests.flat_map(|above| ["Cargo.toml", "Cargo.lock"].map(|n| above.join(n)));
    let inputs: BTreeSet<_> =
        manifests.filter(|path| path.exists()).chain(sources.clone()).collect();
    for input in inputs {
        println!("cargo::rerun-if-changed={}", input.display());
    }
}

/// The names of the core's entry points, without their prefix.
fn entry_points(core: &Path) -> Result<BTreeSet<String>> {
    let bytes = fs::read(core)?;
    let exports = ElfFile::<FileHeader64<Endianness>>::parse(&*bytes)?.exports()?;
    let names = exports.iter().filter_map(|export| str::from_utf8(export.name()).ok());
    Ok(names.filter_map(|name| name.strip_prefix(PREFIX)).map(String::from).collect())
}

/// Rust source that embeds the files, and names them by a hash of their contents.
fn bundle(files: &[String], out: &Path) -> Result<String> {
    let (mut entries, mut hasher) = (String::new(), DefaultHasher::new());
    for name in files {
        (name, fs::read(out.join(name))?).hash(&mut hasher);
        write!(entries, "({name:?}, include_bytes!({:?})),", out.join(name))?;
    }
    Ok(format!(r#"Bundle {{ hash: "{:016x}", files: &[{entries}] }}"#, hasher.finish()))
}

fn run(command: &mut Command) -> Result<()> {
    let status = command.status().map_err(|error| format!("{command:?}: {error}"))?;
    if status.success() { Ok(()) } else { Err(format!("{command:?}: {status}").into()) }
}
