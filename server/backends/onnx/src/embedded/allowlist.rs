//! The operators, opsets, inputs and attributes that rten may run, as `operators.txt` lists them.

use std::{ops::RangeInclusive, sync::LazyLock};

use despina_tensor::{DataType, Quoted};

use super::guards::Guard;
use crate::graph::schema::{AttributeProto, NodeProto, attribute_type};

const TYPES: [(&str, DataType); 6] = [
    ("f32", DataType::Fp32),
    ("i64", DataType::Int64),
    ("i32", DataType::Int32),
    ("i8", DataType::Int8),
    ("u8", DataType::Uint8),
    ("bool", DataType::Bool),
];

static ENTRIES: LazyLock<Vec<Entry>> = LazyLock::new(|| {
    let lines = include_str!("operators.txt").lines();
    let entries = lines.filter(|line| !line.is_empty() && !line.starts_with('#')).map(Entry::parse);
    entries.collect::<Option<_>>().expect("each line of operators.txt has its six columns")
});

/// One line of the table.
pub struct Entry {
    operators: &'static str,
    opsets: RangeInclusive<i64>,
    inputs: Vec<&'static str>,
    max_outputs: usize,
    attributes: &'static str,
    pub guards: Vec<Guard>,
}

/// The entry that allows a node, given the type of each input that it has. The error completes
/// "it ...".
pub fn find(
    node: &NodeProto,
    opset: i64,
    types: &[Option<DataType>],
) -> Result<&'static Entry, String> {
    let operator = &node.op_type;
    let names_it = |entry: &&Entry| entry.operators.split(' ').any(|name| name == operator);
    let Some(entry) = ENTRIES.iter().find(names_it) else {
        return Err(format!("uses operator {}", Quoted(operator)));
    };
    if !node.is_standard() {
        return Err(format!("uses {operator} of domain {}", Quoted(&node.domain)));
    }
    let refuse = |what: String| Err(format!("uses {operator} {what}, which is unsupported"));
    if !entry.opsets.contains(&opset) {
        return refuse(format!("of opset {opset}"));
    }
    if let Some(at) = (0..types.len().max(entry.inputs.len())).find(|&at| !entry.takes(types, at)) {
        return refuse(match types.get(at).copied().flatten() {
            Some(data_type) => format!("with {data_type} as input {}", at + 1),
            None => format!("without input {}", at + 1),
        });
    }
    if node.output.iter().skip(entry.max_outputs).any(|name| !name.is_empty()) {
        return refuse(format!("with {} outputs", node.output.len()));
    }
    if let Some(attribute) = node.attribute.iter().find(|attribute| !entry.allows(attribute)) {
        let values = values(attribute).join(",");
        return refuse(format!("with attribute {} = {}", Quoted(&attribute.name), Quoted(&values)));
    }
    Ok(entry)
}

impl Entry {
    fn parse(line: &'static str) -> Option<Self> {
        let columns = Vec::from_iter(line.split('|').map(str::trim));
        let [operators, opsets, inputs, outputs, attributes, guards] = columns[..] else {
            return None;
        };
        let (first, last) = opsets.split_once('-')?;
        Some(Self {
            operators,
            opsets: first.parse().ok()?..=last.parse().ok()?,
            inputs: inputs.split_whitespace().collect(),
            max_outputs: outputs.parse().ok()?,
            attributes,
            guards: guards.split_whitespace().map(Guard::named).collect::<Option<_>>()?,
        })
    }

    fn takes(&self, types: &[Option<DataType>], at: usize) -> bool {
        let listed = self.inputs.get(at).or(self.inputs.last().filter(|last| last.ends_with('*')));
        let Some(given) = types.get(at).copied().flatten() else {
            return listed.is_none_or(|listed| listed.ends_with(['?', '*']));
        };
        let mut names =
            listed.into_iter().flat_map(|it| it.trim_end_matches(['?', '*']).split(','));
        names.any(|name| match name {
            "any" => TYPES.iter().any(|&(_, known)| known == given),
            "=" => types[0] == Some(given),
            name => TYPES.contains(&(name, given)),
        })
    }

    fn allows(&self, attribute: &AttributeProto) -> bool {
        self.attributes.split_whitespace().any(|listed| match listed.split_once('=') {
            None => listed == attribute.name,
            Some((name, allowed)) => {
                let values = values(attribute);
                name == attribute.name
                    && !values.is_empty()
                    && values.iter().all(|value| allowed.split(',').any(|known| known == value))
            }
        })
    }
}

/// As the table would spell them.
fn values(attribute: &AttributeProto) -> Vec<String> {
    match attribute.r#type {
        attribute_type::FLOAT => vec![attribute.f.to_string()],
        attribute_type::INT => vec![attribute.i.to_string()],
        attribute_type::STRING => vec![String::from_utf8_lossy(&attribute.s).into_owned()],
        attribute_type::INTS => attribute.ints.iter().map(i64::to_string).collect(),
        _ => Vec::new(),
    }
}
