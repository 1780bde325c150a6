//! Generates the libraries that give the core's entry points their C names and symbol versions.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use adverb_abi::symbols::{
    CORE, Library, PREFIX, PROVIDER_VARIABLE, STOCK, STOCK_FUNCTIONS, provider_functions,
};

use crate::{Result, run};

/// Builds `NAME.so.1` in `out`, and an empty `NAME.so` that needs it, and returns their names.
///
/// Without the second, `dlopen("NAME.so")` would search the disk and find rdma-core's library.
pub fn build(
    library: &Library,
    entry_points: &BTreeSet<String>,
    out: &Path,
) -> Result<[String; 2]> {
    let (versioned, plain) = (format!("{}.so.1", library.name), format!("{}.so", library.name));
    fs::write(out.join("stub.s"), assembly(library, entry_points)?)?;
    fs::write(out.join("stub.map"), version_script(library))?;
    link(&versioned, &["stub.s", "-Wl,--version-script=stub.map", CORE], out)?;
    // Zig links nothing without a source file.
    fs::write(out.join("stub.s"), "")?;
    link(&plain, &["stub.s", &versioned], out)?;
    Ok([versioned, plain])
}

/// Builds the library that is loaded under a stock driver, and returns its name.
pub fn build_stock(out: &Path) -> Result<String> {
    let functions = STOCK_FUNCTIONS.map(|(name, target)| jump(name, target));
    fs::write(out.join("stub.s"), functions.into_iter().collect::<Result<String>>()?)?;
    link(STOCK, &["stub.s", CORE], out)?;
    Ok(STOCK.into())
}

/// A function called `label` that jumps to an entry point.
fn jump(label: &str, target: &str) -> Result<String> {
    let (jump, relocation) = match env::var("CARGO_CFG_TARGET_ARCH")?.as_str() {
        "x86_64" => ("jmp", "@PLT"),
        "aarch64" => ("b", ""),
        other => return Err(format!("there are no stubs for {other}").into()),
    };
    Ok(format!(
        ".globl {label}; .type {label}, %function\n{label}: {jump} {PREFIX}{target}{relocation}\n"
    ))
}

/// Each function is one jump: to its entry point, or to the one that fails as it should.
fn assembly(library: &Library, entry_points: &BTreeSet<String>) -> Result<String> {
    let mut text = String::new();
    for function in library.functions() {
        let (name, nodes) = (function.name, function.version.nodes());
        let target =
            if entry_points.contains(name) { name } else { function.failure.entry_point() };
        for node in &nodes {
            let label = format!("stub.{name}.{node}");
            let at = if Some(node) == nodes.last() { "@@" } else { "@" };
            writeln!(text, ".symver {label}, {name}{at}{node}")?;
            text += &jump(&label, target)?;
        }
    }
    if library.name == "libibverbs" {
        for (name, target) in provider_functions() {
            text += &jump(&name, target)?;
        }
        writeln!(text, ".comm {PROVIDER_VARIABLE}, 1")?;
    }
    Ok(text)
}

fn version_script(library: &Library) -> String {
    let nodes: BTreeSet<_> = library.functions().flat_map(|f| f.version.nodes()).collect();
    let mut hidden = Some("local: stub.*;");
    nodes.iter().map(|node| format!("{node} {{ {} }};\n", hidden.take().unwrap_or(""))).collect()
}

fn link(name: &str, inputs: &[&str], out: &Path) -> Result<()> {
    let mut cc = Command::new(env::var_os("RUSTC_LINKER").unwrap_or("cc".into()));
    cc.args(["-shared", "-nostdlib", "-s", "-o", name, &format!("-Wl,-soname,{name}")]);
    cc.arg("-Wl,--no-as-needed,--no-undefined,-rpath,$ORIGIN,-z,noexecstack");
    run(cc.args(inputs).current_dir(out))
}
