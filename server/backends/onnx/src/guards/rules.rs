//! The table of operators whose CPU kernels in ONNX Runtime can end the process or never return,
//! with the check that prevents each fault.
//!
//! `tests/onnx_faults.py` finds such faults, by giving each operator empty tensors and extreme numbers.

use super::{
    check::GuardCheck,
    facts::{ElementClass, FactScope},
};
use crate::graph::schema::NodeProto;

/// The guard that one node needs.
pub struct GuardSpec {
    pub check: GuardCheck,
    /// The indices of the node's inputs that the guard checks.
    pub checked_inputs: Vec<usize>,
    /// The index of the input that is held back until the check has passed. ONNX Runtime can no
    /// longer infer that input's shape at load. So where there is a choice, it is an input from
    /// which the node's outputs do not take their shape.
    pub gated_input: usize,
}

/// Returns the guard that the node needs, or `None` if no request can make the node fault.
pub fn guard_for(node: &NodeProto, scope: &FactScope<'_>) -> Option<GuardSpec> {
    let facts = |index| scope.input_facts(node, index);
    let has_input = |index| node.input_name(index).is_some();
    let guard = |check, checked_inputs: &[usize], gated_input| {
        Some(GuardSpec { check, checked_inputs: checked_inputs.to_vec(), gated_input })
    };
    let not_empty = |checked_input, exempt_axes: &[i64], gated_input| {
        if facts(checked_input).has_fixed_shape {
            return None;
        }
        let check = GuardCheck::NotEmpty { exempt_axes: exempt_axes.to_vec() };
        guard(check, &[checked_input], gated_input)
    };
    let is_float = |index| facts(index).class == Some(ElementClass::Float);
    let division_may_trap = || !is_float(0) && !is_float(1) && !facts(1).is_positive;
    // A string's characters lie outside the memory that `runtime::workspace` counts.
    let copies_strings = facts(0).class == Some(ElementClass::String) && !facts(0).is_constant;
    // Inside a function, the caller may choose the attribute's value, which is then unknown here.
    let axis_attribute = node.attribute("axis").filter(|axis| axis.ref_attr_name.is_empty());
    let axis = axis_attribute.map(|axis| axis.i);
    let domain = if node.is_standard() { "" } else { node.domain.as_str() };
    match (domain, node.op_type.as_str()) {
        ("", "Div") if division_may_trap() => guard(GuardCheck::Quotient, &[0, 1], 1),
        ("", "Mod") if division_may_trap() => guard(GuardCheck::Remainder, &[0, 1], 1),
        ("", "LSTM") | ("com.microsoft", "DynamicQuantizeLSTM") => not_empty(0, &[0, 2], 0),
        ("", "GRU") => not_empty(0, &[], 0),
        ("", "InstanceNormalization") => not_empty(0, &[0, 1], 1),
        ("", "Conv") | ("com.microsoft", "FusedConv") => not_empty(1, &[0, 1], 1),
        // The kernel is safe over one or two spatial axes, where the weights have a rank of 3 or 4.
        ("", "ConvTranspose") if facts(1).rank.is_none_or(|rank| rank > 4) => {
            not_empty(0, &[0, 1], if has_input(2) { 2 } else { 0 })
        }
        // Input 2 is the window, and input 3 is the frame length.
        ("", "STFT") if has_input(2) => not_empty(2, &[], 1),
        ("", "STFT") if !facts(3).is_positive => guard(GuardCheck::Positive, &[3], 3),
        ("", "Unique") if node.attribute("axis").is_some() => not_empty(0, axis.as_slice(), 0),
        ("", "Expand") if copies_strings => guard(GuardCheck::ExpandedStrings, &[0, 1], 1),
        ("", "Tile") if copies_strings => guard(GuardCheck::TiledStrings, &[0, 1], 1),
        ("", "Gather") if copies_strings => {
            guard(GuardCheck::GatheredStrings { axis: axis.unwrap_or(0) }, &[0, 1], 1)
        }
        ("com.microsoft", "QAttention") => not_empty(0, &[1, 2], 3),
        ("com.microsoft", "Inverse") => guard(GuardCheck::Square, &[0], 0),
        ("ai.onnx.ml", "FeatureVectorizer") => {
            let all_inputs: Vec<_> = (0..node.input.len()).collect();
            guard(GuardCheck::NotEmpty { exempt_axes: vec![1] }, &all_inputs, 0)
        }
        _ => None,
    }
}
