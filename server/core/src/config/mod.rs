//! A model's config, from the text that someone wrote to one that is checked and complete.
//!
//! A [`ConfigDraft`] carries the config through these stages, and collects what is wrong with it.
//!
//! | Stage | Files |
//! |---|---|
//! | Parsing `config.pbtxt`, or JSON | [`text`], which uses [`lexer`], or [`json`] |
//! | Checking what was written | [`validate`], and [`support`] for the fields that a backend may lack |
//! | Filling in Triton's defaults | [`defaults`] |
//! | Auto-completion from the model's files | The backend's, with [`model_settings`] |
//! | Checking the completed config | [`validate`] and [`scheduling`] |
//! | Filling in the batchers' defaults | [`defaults`] |

pub(crate) mod defaults;
mod draft;
mod json;
mod lexer;
mod model_settings;
mod paths;
mod scheduling;
pub(crate) mod support;
mod text;
pub(crate) mod validate;

use std::sync::LazyLock;

use despina_proto as proto;
use despina_tensor::DataType;
use prost_reflect::{DescriptorPool, MessageDescriptor};

pub(crate) use self::support::FieldSupport;
pub use self::{
    draft::{ConfigDraft, Finding, Severity},
    json::{to_served_json, to_written_json},
    model_settings::read_settings,
    paths::stays_inside,
    scheduling::{
        ImplicitTensor, implicit_inputs, implicit_outputs, ragged_names, sequence_batching,
    },
    support::RefusalAdvice,
    validate::completed as check_completed,
};

/// Each data type as a config writes it, and as a tensor has it.
const DATA_TYPES: [(proto::DataType, DataType); 14] = {
    use proto::DataType::*;
    [
        (TypeBool, DataType::Bool),
        (TypeUint8, DataType::Uint8),
        (TypeUint16, DataType::Uint16),
        (TypeUint32, DataType::Uint32),
        (TypeUint64, DataType::Uint64),
        (TypeInt8, DataType::Int8),
        (TypeInt16, DataType::Int16),
        (TypeInt32, DataType::Int32),
        (TypeInt64, DataType::Int64),
        (TypeFp16, DataType::Fp16),
        (TypeBf16, DataType::Bf16),
        (TypeFp32, DataType::Fp32),
        (TypeFp64, DataType::Fp64),
        (TypeString, DataType::Bytes),
    ]
};

/// Returns the tensor's data type for a config's. The result is `None` for TYPE_INVALID, which is what an
/// omitted `data_type` reads as.
pub fn tensor_data_type(written: proto::DataType) -> Option<DataType> {
    DATA_TYPES.iter().find(|(in_config, _)| *in_config == written).map(|(_, in_tensor)| *in_tensor)
}

/// Returns the config's data type for a tensor's.
pub fn config_data_type(data_type: DataType) -> proto::DataType {
    let entry = DATA_TYPES.iter().find(|(_, in_tensor)| *in_tensor == data_type);
    let (in_config, _) = entry.expect("every data type is listed");
    *in_config
}

/// Returns the protobuf descriptor of `ModelConfig`, which both parsers follow.
fn schema() -> MessageDescriptor {
    static SCHEMA: LazyLock<MessageDescriptor> = LazyLock::new(|| {
        let pool =
            DescriptorPool::decode(proto::DESCRIPTORS).expect("the build made the descriptors");
        pool.get_message_by_name("inference.ModelConfig").expect("model_config.proto declares it")
    });
    SCHEMA.clone()
}

/// Returns whether a config asks that a failure to load leave the server running and ready.
pub fn asks_to_be_optional(config: &proto::ModelConfig) -> bool {
    let parameter = config.parameters.get("DESPINA_OPTIONAL");
    parameter.is_some_and(|parameter| parameter.string_value == "true")
}

/// Returns whether a config has a `backend` or a `platform` field.
pub(crate) fn names_backend(config: &proto::ModelConfig) -> bool {
    !config.backend.is_empty() || !config.platform.is_empty()
}

/// Reports the faults that can be judged before a backend has completed the config.
pub fn check_as_written(draft: &mut ConfigDraft) {
    validate::as_written(draft);
    support::check(draft);
}
