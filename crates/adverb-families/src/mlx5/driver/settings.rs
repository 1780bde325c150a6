//! The environment variables that rdma-core's driver reads, with the meanings that it gives them.

use std::env;
use std::sync::Arc;

use adverb_uverbs::dma::DmaBuffer;
use adverb_verbs::{Error, QpType, Result};

use super::Scatter;
use super::stall::{Rule, Stall};

fn value(name: &str) -> Option<String> {
    env::var_os(name).map(|value| value.to_string_lossy().trim().into())
}

pub fn cqe_size() -> Result<u32> {
    match value("MLX5_CQE_SIZE").as_deref() {
        None | Some("64") => Ok(64),
        Some("128") => Ok(128),
        Some(other) => Err(Error::invalid(format!("MLX5_CQE_SIZE is {other:?}, not 64 or 128"))),
    }
}

pub fn scatter() -> Scatter {
    if value("MLX5_SCATTER_TO_CQE").as_deref() == Some("0") {
        Scatter::Never
    } else {
        Scatter::Usual
    }
}

/// The pauses of a completion queue, if it is to make any.
pub fn stall() -> Option<Stall> {
    value("MLX5_STALL_CQ_POLL").filter(|value| value != "0")?;
    let number = |name| value(&format!("MLX5_STALL_{name}"))?.parse::<i32>().ok();
    let [least, most, growth, decay] =
        [("CQ_POLL_MIN", 60), ("CQ_POLL_MAX", 100_000), ("CQ_INC_STEP", 100), ("CQ_DEC_STEP", 10)]
            .map(|(name, default)| number(name).unwrap_or(default).max(0).cast_unsigned());
    Some(Stall::new(match u32::try_from(number("NUM_LOOP").unwrap_or(60)) {
        Ok(readings) => Rule::Fixed { readings },
        Err(_) => Rule::Adaptive { cycles: least, least, most, growth, decay },
    }))
}

/// Whether the WQEs of a "QP", an "SRQ" or an "RWQ" are signed.
pub fn is_signed(object: &str) -> bool {
    value(&format!("MLX5_{object}_SIGNATURE")).is_some()
}

/// The variable that puts the rings of this kind of queue pair in huge pages.
pub fn huge_switch(kind: QpType) -> &'static str {
    match kind {
        QpType::Rc => "HUGE_RC",
        QpType::Uc => "HUGE_UC",
        QpType::Ud => "HUGE_UD",
        QpType::Raw => "HUGE_RAW_ETH",
        _ => "HUGE_NA",
    }
}

/// Memory for the rings of a "QP", a "CQ" or an "SRQ", in huge pages if the variable `switch` or
/// that object's type of allocation says so.
pub fn allocate(object: &str, switch: Option<&str>, length: usize) -> Result<Arc<DmaBuffer>> {
    let huge =
        |cause| DmaBuffer::huge(length).map_err(|error| error.about(format_args!("{cause}")));
    if let Some(switch) = switch.filter(|switch| value(switch).as_deref() == Some("y")) {
        return huge(format!("{switch}=y"));
    }
    let name = format!("MLX_{object}_ALLOC_TYPE");
    match value(&name).map(|kind| kind.to_uppercase()).as_deref() {
        Some("HUGE") => huge(format!("{name}=HUGE")),
        Some("PREFER_HUGE" | "ALL") => {
            DmaBuffer::huge(length).or_else(|_| DmaBuffer::private(length))
        }
        _ => DmaBuffer::private(length),
    }
}
