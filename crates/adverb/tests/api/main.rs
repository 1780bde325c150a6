//! The safe API, on the software NIC. Each topic is a module, so that they are linked once.

mod allocation;
mod connections;
mod datagrams;
mod fixture;
mod memory;
mod ownership;
mod programs;
mod requests;
mod sharing;
mod waiting;

#[test]
fn misuse_does_not_compile() {
    trybuild::TestCases::new().compile_fail("tests/misuse/*.rs");
}
