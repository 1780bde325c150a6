//! Generates `docs/functions.md` from the symbol table and the core's own exports, and checks it.

use std::collections::BTreeSet;
use std::fmt::Write;

use adverb_abi::symbols::{Failure, Function, LIBRARIES, Library, Version};

const ENTRY_POINTS: &str = include_str!(concat!(env!("OUT_DIR"), "/entry_points.txt"));

const INTRODUCTION: &str = "\
Every function that a program built against rdma-core 44 to 65 can call, and whether it works.
An unsupported function is still there, so programs that import it load. It sets `errno` to
`EOPNOTSUPP`, and returns what the table says. An inline function is one that the header calls
through a function table. [The C interface](c-interface.md) has the limits of those that work.";

#[test]
fn the_page_is_current() {
    crate::pages::check("Functions", &page());
}

#[test]
fn every_entry_point_is_in_the_symbol_table() {
    let known: BTreeSet<_> =
        LIBRARIES.iter().flat_map(Library::functions).map(|function| function.name).collect();
    let is_internal = |name: &str| name.starts_with("unsupported_") || name.starts_with("stock_");
    let stray = |name: &&str| !known.contains(name) && !is_internal(name);
    assert_eq!(Vec::from_iter(ENTRY_POINTS.lines().filter(stray)), [""; 0]);
}

fn page() -> String {
    let mut page = format!("{INTRODUCTION}\n");
    for library in LIBRARIES {
        let mut functions: Vec<_> = library.functions().collect();
        functions.sort_by_key(|function| function.name.trim_start_matches('_'));
        let (working, all) = (functions.iter().filter(|f| works(f)).count(), functions.len());
        writeln!(page, "\n## {}\n\n{working} of {all} work.\n", library.name).unwrap();
        page += "| Function | Version | Status |\n|---|---|---|\n";
        page.extend(functions.iter().map(row));
    }
    page
}

fn works(function: &Function) -> bool {
    ENTRY_POINTS.lines().any(|name| name == function.name)
}

fn row(function: &Function) -> String {
    let version = match function.version {
        Version::Named(node) => node,
        Version::Private => "private",
        Version::Inline => "inline",
    };
    let status = match function.failure {
        _ if works(function) => "working",
        Failure::Errno => "unsupported: `EOPNOTSUPP`",
        Failure::NegatedErrno => "unsupported: `-EOPNOTSUPP`",
        Failure::MinusOne => "unsupported: -1",
        Failure::Null => "unsupported: `NULL`",
        Failure::Zero => "unsupported: 0 or nothing",
    };
    format!("| `{}` | {version} | {status} |\n", function.name)
}
