//! End-to-end tests: real programs under the built `adverb`, as an unprivileged user.
//!
//! Each topic is a module, and all share one binary, so that they are linked once.

pub mod gids;
mod harness;

mod aligned;
mod bench;
mod capture;
mod cases;
mod cluster;
mod command_line;
mod confinement;
mod devices;
mod differential;
mod ethernet;
mod examples;
mod explanations;
mod families;
mod faults;
mod inspection;
mod interface;
mod isolation;
mod judging;
mod links;
mod loader;
mod management;
mod matrix;
mod middleware;
mod network;
mod perftest;
mod pinned;
mod processes;
mod pytest;
mod pyverbs;
mod rdmacm;
mod recipes;
mod rsockets;
mod rust;
mod shortages;
mod sizes;
mod strict;
mod sysfs;
mod users;
mod words;
