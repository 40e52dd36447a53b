//! A config in JSON: parsing one that a client sends, and the two forms in which one is shown.

use despina_proto::ModelConfig;
use prost_reflect::{DynamicMessage, FieldDescriptor, Kind, MessageDescriptor, SerializeOptions};
use serde_json::Value;

use super::{schema, text};

/// Returns protobuf's own JSON form of a config, with the original field names.
pub fn to_written_json(config: &ModelConfig) -> Value {
    let mut json = to_json(config, SerializeOptions::new());
    json.sort_all_objects();
    json
}

/// Returns a config as Triton's HTTP route does: defaults are shown, and 64-bit integers are numbers.
pub fn to_served_json(config: &ModelConfig) -> Value {
    let options =
        SerializeOptions::new().skip_default_fields(false).stringify_64_bit_integers(false);
    to_json(config, options)
}

fn to_json(config: &ModelConfig, options: SerializeOptions) -> Value {
    let mut message = DynamicMessage::new(schema());
    message.transcode_from(config).expect("both come from one schema");
    // The value goes through text, so that a float of 0.1 is not widened to 0.10000000149.
    let mut serializer = serde_json::Serializer::new(Vec::new());
    let options = options.use_proto_field_name(true);
    message.serialize_with_options(&mut serializer, &options).expect("a config can be written");
    serde_json::from_slice(&serializer.into_inner()).expect("a config is valid JSON")
}

/// Parses a config, or says what is wrong with it.
pub(super) fn parse(json: &str) -> Result<ModelConfig, String> {
    let message = parse_message(json).map_err(|error| explain_failure(json, &error))?;
    Ok(message.transcode_to().expect("both come from one schema"))
}

fn parse_message(json: &str) -> serde_json::Result<DynamicMessage> {
    let mut deserializer = serde_json::Deserializer::from_str(json);
    let message = DynamicMessage::deserialize(schema(), &mut deserializer)?;
    deserializer.end()?;
    Ok(message)
}

/// Returns a message for a config that could not be parsed, with a suggestion if a name is misspelt.
fn explain_failure(json: &str, error: &serde_json::Error) -> String {
    let value = serde_json::from_str(json).ok();
    match value.and_then(|value| find_misspelling(&schema(), &value)) {
        Some(problem) => format!("line {}: {problem}", error.line()),
        None => format!("expected a ModelConfig in JSON: {error}"),
    }
}

/// Returns the original names of the top-level fields that a config in JSON has.
pub(super) fn top_level_fields(json: &str) -> Vec<String> {
    let object: Value = serde_json::from_str(json).unwrap_or_default();
    let is_present = |field: &FieldDescriptor| {
        object.get(field.name()).is_some() || object.get(field.json_name()).is_some()
    };
    schema().fields().filter(is_present).map(|field| field.name().to_owned()).collect()
}

/// Describes the first unknown field or enum value in a message, with its nearest valid spelling.
fn find_misspelling(message: &MessageDescriptor, object: &Value) -> Option<String> {
    object.as_object()?.iter().find_map(|(name, value)| {
        match message.get_field_by_name(name).or_else(|| message.get_field_by_json_name(name)) {
            Some(field) => find_misspelling_in_field(&field, name, value),
            None => Some(text::unknown_field(message, name)),
        }
    })
}

/// Looks in each element of a known field. `name` is the field's name as it was written.
fn find_misspelling_in_field(field: &FieldDescriptor, name: &str, value: &Value) -> Option<String> {
    let (element_kind, elements): (_, Vec<_>) = match (field.kind(), value) {
        (Kind::Message(entry), Value::Object(map)) if field.is_map() => {
            (entry.map_entry_value_field().kind(), map.values().collect())
        }
        (kind, Value::Array(list)) => (kind, list.iter().collect()),
        (kind, value) => (kind, vec![value]),
    };
    elements.into_iter().find_map(|element| match (&element_kind, element) {
        (Kind::Message(message), _) => find_misspelling(message, element),
        (Kind::Enum(descriptor), Value::String(word))
            if descriptor.get_value_by_name(word).is_none() =>
        {
            Some(text::unknown_value(descriptor, name, word))
        }
        _ => None,
    })
}
