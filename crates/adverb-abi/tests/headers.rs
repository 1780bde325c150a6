//! Has the C compiler compare every declaration with the installed headers.
//!
//! Set `CPATH` to check against another release of rdma-core.

use std::io::Write;
use std::process::{Command, Stdio};

use adverb_abi::layout::{Declarations, Field, Struct};
use adverb_verbs::*;

#[test]
fn libibverbs_structs_and_constants_match() {
    check_declarations("infiniband/verbs.h", adverb_abi::verbs::DECLARATIONS);
    if compile("infiniband/verbs.h", "", "-E").unwrap().contains("IBV_REG_MR_MASK_BUF") {
        check_declarations("infiniband/verbs.h", &[adverb_abi::verbs::RECENT_DECLARATIONS]);
    }
}

#[test]
fn librdmacm_structs_and_constants_match() {
    check_declarations("rdma/rdma_cma.h infiniband/ib.h", adverb_abi::rdmacm::ALL_DECLARATIONS);
}

#[test]
fn libefa_structs_and_constants_match() {
    check_declarations("infiniband/efadv.h", adverb_abi::efadv::ALL_DECLARATIONS);
}

#[test]
fn libmlx5_structs_start_as_declared() {
    let claims = claims("infiniband/mlx5dv.h", adverb_abi::mlx5dv::ALL_DECLARATIONS).into_iter();
    let at_least = |claim: String| match claim.starts_with("sizeof(struct") {
        true => claim.replace("==", ">="),
        false => claim,
    };
    prove("infiniband/mlx5dv.h", claims.map(at_least));
}

#[test]
fn enumerations_of_the_vocabulary_match() {
    let mut claims = Vec::new();
    macro_rules! values {
        ($($type:ty: $prefix:literal),+) => {$(
            claims.extend(<$type>::ALL.iter().map(|&value| {
                let name = value.to_string().to_uppercase().replace("UNKNOWN", "UNSPECIFIED");
                let name = name.replace("SRD", "DRIVER");
                format!("{}{} == {}", $prefix, name.replace(' ', "_"), value as u8)
            }));
        )+};
    }
    values!(Status: "", CompletionOpcode: "", EventKind: "", WindowType: "", AtomicScope: "IBV_");
    values!(QpType: "IBV_QPT_", QpState: "IBV_QPS_", Mtu: "IBV_MTU_", PortState: "IBV_PORT_");
    values!(LinkLayer: "IBV_LINK_LAYER_", GidType: "IBV_GID_TYPE_");
    values!(FlowKind: "", Layer: "");
    let own = ["IBV_QPT_WQ", "IBV_QPT_DCI", "IBV_QPT_DCT"];
    claims.retain(|claim| !own.iter().any(|name| claim.starts_with(name)));
    prove("infiniband/verbs.h", claims);
}

#[test]
fn flags_of_the_vocabulary_match() {
    let mut claims = Vec::new();
    macro_rules! flags {
        ($($type:ty: $prefix:literal),+) => {$(
            claims.extend(<$type>::all().iter_names().map(|(name, flag)| {
                format!("{}{name} == {}", $prefix, flag.bits())
            }));
        )+};
    }
    flags!(Access: "IBV_ACCESS_", QpMask: "IBV_QP_", Operations: "IBV_QP_EX_WITH_");
    flags!(SendFlags: "IBV_SEND_", CompletionFlags: "IBV_WC_", HashFields: "IBV_RX_HASH_");
    flags!(DeviceCapabilities: "IBV_DEVICE_", OnDemandOperations: "IBV_ODP_SUPPORT_");
    let own = [
        "IBV_QP_EX_WITH_DESCRIPTOR",
        "IBV_QP_EX_WITH_INTERNAL",
        "IBV_QP_EX_WITH_RDMA_READ_WITH_INV",
    ];
    // Linux has these, but not the header of rdma-core 44.
    let newer = ["IBV_DEVICE_ATOMIC_WRITE", "IBV_ODP_SUPPORT_ATOMIC_WRITE"];
    claims.retain(|claim| !own.iter().chain(&newer).any(|name| claim.starts_with(name)));
    prove("infiniband/verbs.h", claims);
}

#[test]
fn a_false_claim_is_caught() {
    let errors = compile("infiniband/verbs.h", "_Static_assert(IBV_QPT_RC == 3, \"wrong\");", "-S");
    assert!(errors.unwrap_err().contains("wrong"));
}

fn check_declarations(header: &str, modules: &[Declarations]) {
    prove(header, claims(header, modules));
}

fn claims(header: &str, modules: &[Declarations]) -> Vec<String> {
    let text = compile(header, "", "-E").unwrap();
    let constants = modules.iter().flat_map(|module| module.constants);
    let structs = modules.iter().flat_map(|module| module.structs);
    let claims = constants.map(|(name, value)| format!("{name} == {value}"));
    claims.chain(structs.flat_map(|layout| claims_about(layout, &text))).collect()
}

/// Fields that are newer than the header are left out, and then its struct may be the smaller.
fn claims_about(layout: &Struct, header_text: &str) -> Vec<String> {
    let Struct { name, size, .. } = layout;
    let body = header_text.split(&format!("{name} {{")).nth(1).unwrap_or_default();
    let body = body.split("\n};").next().unwrap_or_default();
    let known: Vec<_> = layout.later.iter().filter(|field| body.contains(field.name)).collect();
    // This struct alone grows at the front, so it is measured from its end.
    let growth = match *name {
        "struct verbs_context" => format!("(sizeof({name}) - {size})"),
        _ => "0".into(),
    };
    let relation = if known.len() == layout.later.len() { "==" } else { "<=" };
    let mut claims = vec![format!("sizeof({name}) {relation} {growth} + {size}")];
    for Field { name: field, offset, size } in layout.fields.iter().chain(known) {
        let field = field.trim_start_matches("r#");
        claims.push(format!("offsetof({name}, {field}) == {growth} + {offset}"));
        claims.push(format!("sizeof((({name} *)0)->{field}) == {size}"));
    }
    claims
}

fn prove(header: &str, claims: impl IntoIterator<Item = String>) {
    let assertions: Vec<_> =
        claims.into_iter().map(|claim| format!("_Static_assert({claim}, \"{claim}\");")).collect();
    assert!(!assertions.is_empty());
    if let Err(errors) = compile(header, &assertions.join("\n"), "-fsyntax-only") {
        panic!("<{header}> disagrees:\n{errors}");
    }
}

fn compile(headers: &str, source: &str, stage: &str) -> Result<String, String> {
    let mut cc = Command::new("cc");
    cc.args(headers.split(' ').flat_map(|header| ["-include", header]));
    cc.args([stage, "-xc", "-", "-o", "-"]);
    let piped = cc.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = piped.spawn().expect("cc runs");
    child.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}
