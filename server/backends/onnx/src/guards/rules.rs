//! The inputs on which ONNX Runtime's CPU kernels end the process, or never return.
//!
//! `tests/onnx_faults.py` finds them, by giving each operator empty tensors and extreme numbers.

use super::{
    Check,
    facts::{Kind, Scope},
};
use crate::graph::schema::NodeProto;

pub struct Guard {
    pub check: Check,
    /// The places of the inputs that are checked.
    pub examined: Vec<usize>,
    /// The place of the input that waits for the check. ONNX Runtime no longer knows its shape
    /// beforehand, so it is one that the node's outputs do not take theirs from, where there is one.
    pub carrier: usize,
}

pub fn guard(node: &NodeProto, scope: &Scope<'_>) -> Option<Guard> {
    let input = |at| scope.input(node, at);
    let guard = |check, examined: &[usize], carrier| {
        Some(Guard { check, examined: examined.to_vec(), carrier })
    };
    let not_empty = |at, exempt_axes: &[i64], carrier| {
        let check = Check::NotEmpty(exempt_axes.to_vec());
        guard(check, &[at], carrier).filter(|_| !input(at).has_fixed_shape)
    };
    let is_float = |at| input(at).kind == Some(Kind::Float);
    let may_trap = || !is_float(0) && !is_float(1) && !input(1).is_positive;
    // A string's characters lie outside the memory that `runtime::workspace` counts.
    let copies_strings = input(0).kind == Some(Kind::String) && !input(0).is_constant;
    // In a function, the caller may choose an attribute.
    let axis = node.attribute("axis").filter(|axis| axis.ref_attr_name.is_empty()).map(|it| it.i);
    let domain = if node.is_standard() { "" } else { node.domain.as_str() };
    match (domain, node.op_type.as_str()) {
        ("", "Div") if may_trap() => guard(Check::Quotient, &[0, 1], 1),
        ("", "Mod") if may_trap() => guard(Check::Remainder, &[0, 1], 1),
        ("", "LSTM") | ("com.microsoft", "DynamicQuantizeLSTM") => not_empty(0, &[0, 2], 0),
        ("", "GRU") => not_empty(0, &[], 0),
        ("", "InstanceNormalization") => not_empty(0, &[0, 1], 1),
        ("", "Conv") | ("com.microsoft", "FusedConv") => not_empty(1, &[0, 1], 1),
        // It is safe over one or two axes.
        ("", "ConvTranspose") if input(1).rank.is_none_or(|rank| rank > 4) => {
            not_empty(0, &[0, 1], if node.given(2).is_some() { 2 } else { 0 })
        }
        ("", "STFT") if node.given(2).is_some() => not_empty(2, &[], 1),
        ("", "STFT") if !input(3).is_positive => guard(Check::Positive, &[3], 3),
        ("", "Unique") if node.attribute("axis").is_some() => not_empty(0, axis.as_slice(), 0),
        ("", "Expand") if copies_strings => guard(Check::ExpandedStrings, &[0, 1], 1),
        ("", "Tile") if copies_strings => guard(Check::TiledStrings, &[0, 1], 1),
        ("", "Gather") if copies_strings => {
            guard(Check::GatheredStrings(axis.unwrap_or(0)), &[0, 1], 1)
        }
        ("com.microsoft", "QAttention") => not_empty(0, &[1, 2], 3),
        ("com.microsoft", "Inverse") => guard(Check::Square, &[0], 0),
        ("ai.onnx.ml", "FeatureVectorizer") => {
            guard(Check::NotEmpty(vec![1]), &Vec::from_iter(0..node.input.len()), 0)
        }
        _ => None,
    }
}
