//! A config in JSON: as an override comes in, and as it is shown.

use despina_proto::ModelConfig;
use prost_reflect::{DynamicMessage, FieldDescriptor, Kind, MessageDescriptor, SerializeOptions};
use serde_json::Value;

use super::{schema, text};

/// Protobuf's own JSON form, with the original field names.
pub fn as_written(config: &ModelConfig) -> Value {
    let mut json = to_json(config, SerializeOptions::new());
    json.sort_all_objects();
    json
}

/// As Triton's HTTP route gives it: defaults are shown, and 64-bit integers are numbers.
pub fn as_served(config: &ModelConfig) -> Value {
    to_json(
        config,
        SerializeOptions::new().skip_default_fields(false).stringify_64_bit_integers(false),
    )
}

fn to_json(config: &ModelConfig, options: SerializeOptions) -> Value {
    let mut message = DynamicMessage::new(schema());
    message.transcode_from(config).expect("both come from one schema");
    // By way of text, so that a float of 0.1 is not widened to 0.10000000149.
    let mut serializer = serde_json::Serializer::new(Vec::new());
    let written =
        message.serialize_with_options(&mut serializer, &options.use_proto_field_name(true));
    written
        .and_then(|()| serde_json::from_slice(&serializer.into_inner()))
        .expect("a config is valid JSON")
}

pub(super) fn parse(json: &str) -> Result<ModelConfig, String> {
    let mut deserializer = serde_json::Deserializer::from_str(json);
    match DynamicMessage::deserialize(schema(), &mut deserializer)
        .and_then(|message| deserializer.end().map(|()| message))
    {
        Ok(message) => Ok(message.transcode_to().expect("both come from one schema")),
        Err(error) => Err(
            match serde_json::from_str(json).ok().and_then(|value| misspelling(&schema(), &value)) {
                Some(problem) => format!("line {}: {problem}", error.line()),
                None => format!("expected a ModelConfig in JSON: {error}"),
            },
        ),
    }
}

/// The top-level fields that are given, under their original names.
pub(super) fn fields(json: &str) -> Vec<String> {
    let given: Value = serde_json::from_str(json).unwrap_or_default();
    let is_given = |field: &FieldDescriptor| {
        given.get(field.name()).or(given.get(field.json_name())).is_some()
    };
    schema().fields().filter(is_given).map(|field| field.name().to_owned()).collect()
}

/// The first unknown field or enum value, with its nearest valid spelling.
fn misspelling(message: &MessageDescriptor, value: &Value) -> Option<String> {
    value.as_object()?.iter().find_map(|(name, value)| {
        let Some(field) =
            message.get_field_by_name(name).or_else(|| message.get_field_by_json_name(name))
        else {
            return Some(text::unknown_field(message, name));
        };
        let (kind, items): (_, Vec<_>) = match (field.kind(), value) {
            (Kind::Message(entry), Value::Object(map)) if field.is_map() => {
                (entry.map_entry_value_field().kind(), map.values().collect())
            }
            (kind, Value::Array(list)) => (kind, list.iter().collect()),
            (kind, value) => (kind, vec![value]),
        };
        items.into_iter().find_map(|item| match (&kind, item) {
            (Kind::Message(inner), _) => misspelling(inner, item),
            (Kind::Enum(kind), Value::String(word)) if kind.get_value_by_name(word).is_none() => {
                Some(text::unknown_value(kind, name, word))
            }
            _ => None,
        })
    })
}
