//! Parses `operators.txt`, and checks nodes against it.
//!
//! That table lists the operators, opsets, input types and attributes that rten may run, which are
//! those that the tests compare with ONNX Runtime. Its header explains the columns.

use std::{ops::RangeInclusive, sync::LazyLock};

use despina_tensor::{DataType, Quoted};

use super::precondition::Precondition;
use crate::graph::schema::{AttributeProto, NodeProto, attribute_type};

/// The element types, by their names in the table.
const TYPES: [(&str, DataType); 6] = [
    ("f32", DataType::Fp32),
    ("i64", DataType::Int64),
    ("i32", DataType::Int32),
    ("i8", DataType::Int8),
    ("u8", DataType::Uint8),
    ("bool", DataType::Bool),
];

static ENTRIES: LazyLock<Vec<AllowlistEntry>> = LazyLock::new(|| {
    let lines = include_str!("operators.txt").lines();
    let rows = lines.filter(|line| !line.is_empty() && !line.starts_with('#'));
    let entries: Option<_> = rows.map(AllowlistEntry::parse).collect();
    entries.expect("each line of operators.txt has its six columns")
});

/// One line of the table, such as `Add Mul Sub | 7-28 | f32,i32,i64 = | 1 | | fits`.
pub struct AllowlistEntry {
    /// The operators that the line is for, separated by spaces.
    operators: &'static str,
    opsets: RangeInclusive<i64>,
    /// A pattern for each input: its types, followed by `?` if it is optional or `*` if it repeats.
    inputs: Vec<&'static str>,
    max_outputs: usize,
    /// The allowed attributes, separated by spaces. Each is `name` or `name=value,value`.
    attributes: &'static str,
    pub preconditions: Vec<Precondition>,
}

/// Returns the entry that allows a node. `input_types` has `None` for an input that is left out.
///
/// The error completes a sentence that begins with the model, as in "it uses operator 'If'".
pub fn find(
    node: &NodeProto,
    opset: i64,
    input_types: &[Option<DataType>],
) -> Result<&'static AllowlistEntry, String> {
    let operator = &node.op_type;
    let Some(entry) = ENTRIES.iter().find(|entry| node.is_one_of(entry.operators)) else {
        return Err(format!("uses operator {}", Quoted(operator)));
    };
    if !node.is_standard() {
        return Err(format!("uses {operator} of domain {}", Quoted(&node.domain)));
    }
    let refuse = |what: String| Err(format!("uses {operator} {what}, which is unsupported"));
    if !entry.opsets.contains(&opset) {
        return refuse(format!("of opset {opset}"));
    }
    let input_count = input_types.len().max(entry.inputs.len());
    if let Some(index) = (0..input_count).find(|&index| !entry.allows_input(input_types, index)) {
        return refuse(match input_types.get(index).copied().flatten() {
            Some(data_type) => format!("with {data_type} as input {}", index + 1),
            None => format!("without input {}", index + 1),
        });
    }
    if node.output.iter().skip(entry.max_outputs).any(|name| !name.is_empty()) {
        return refuse(format!("with {} outputs", node.output.len()));
    }
    for attribute in &node.attribute {
        if !entry.allows_attribute(attribute) {
            let name = Quoted(&attribute.name);
            let values = attribute_values(attribute).join(",");
            return refuse(format!("with attribute {name} = {}", Quoted(&values)));
        }
    }
    Ok(entry)
}

impl AllowlistEntry {
    fn parse(line: &'static str) -> Option<Self> {
        let columns: Vec<_> = line.split('|').map(str::trim).collect();
        let [operators, opsets, inputs, outputs, attributes, guards] = columns[..] else {
            return None;
        };
        let (first_opset, last_opset) = opsets.split_once('-')?;
        let preconditions = guards.split_whitespace().map(Precondition::parse);
        Some(Self {
            operators,
            opsets: first_opset.parse().ok()?..=last_opset.parse().ok()?,
            inputs: inputs.split_whitespace().collect(),
            max_outputs: outputs.parse().ok()?,
            attributes,
            preconditions: preconditions.collect::<Option<_>>()?,
        })
    }

    /// Whether the input at `index` has an allowed type, or is left out and may be.
    fn allows_input(&self, input_types: &[Option<DataType>], index: usize) -> bool {
        let repeating = self.inputs.last().filter(|last| last.ends_with('*'));
        let pattern = self.inputs.get(index).or(repeating);
        let Some(actual) = input_types.get(index).copied().flatten() else {
            return pattern.is_none_or(|pattern| pattern.ends_with(['?', '*']));
        };
        let Some(pattern) = pattern else { return false };
        let mut type_names = pattern.trim_end_matches(['?', '*']).split(',');
        type_names.any(|name| match name {
            "any" => TYPES.iter().any(|&(_, known)| known == actual),
            "=" => input_types[0] == Some(actual),
            name => TYPES.contains(&(name, actual)),
        })
    }

    fn allows_attribute(&self, attribute: &AttributeProto) -> bool {
        self.attributes.split_whitespace().any(|listed| match listed.split_once('=') {
            None => listed == attribute.name,
            Some((name, allowed)) => {
                let values = attribute_values(attribute);
                name == attribute.name
                    && !values.is_empty()
                    && values.iter().all(|value| allowed.split(',').any(|known| known == value))
            }
        })
    }
}

/// Returns an attribute's values as the table spells them, or none if the table cannot spell its type.
fn attribute_values(attribute: &AttributeProto) -> Vec<String> {
    match attribute.r#type {
        attribute_type::FLOAT => vec![attribute.f.to_string()],
        attribute_type::INT => vec![attribute.i.to_string()],
        attribute_type::STRING => vec![String::from_utf8_lossy(&attribute.s).into_owned()],
        attribute_type::INTS => attribute.ints.iter().map(i64::to_string).collect(),
        _ => Vec::new(),
    }
}
