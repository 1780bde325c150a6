//! The C entry points that stand in for libibverbs and its companion libraries.
//!
//! It is built as one shared object, which exports each function as `adverb_NAME`. Generated stub
//! libraries give those their C names and symbol versions. An entry point converts its arguments
//! and delegates to the traits of [`adverb_verbs::provider`]; no rule of verbs lives here.

#[macro_use]
mod edge;

mod confinement;
mod devices;
mod efadv;
mod exit;
mod heap;
mod last_refusal;
mod loaded;
mod mlx5dv;
mod netlink;
mod pinning;
mod rdmacm;
mod report;
mod rsocket;
mod scheduling;
mod stock;
mod sysfs;
mod umad;
mod unsupported;
mod verbs;
