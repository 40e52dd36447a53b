//! Small models and requests for this crate's tests. X goes in and Y comes out, both UINT8.

use std::{path::Path, sync::Arc};

use despina_proto::ModelConfig;
use despina_tensor::{DataType, Result, Shape, Tensor};

use crate::{
    Event, Model, NamedTensor, Reply, Request, RequestedOutput, Response, Responses, Signature,
    backend::{ModelLease, StartContext},
    config::ConfigDraft,
    delivery::Delivery,
    scheduler::{self, Instance, QueueLimits},
};

/// Returns the config of a model named `m`, with `more` text at its end.
pub fn config(more: &str) -> ModelConfig {
    let text = format!(
        r#"name: "m"
        input {{ name: "X" data_type: TYPE_UINT8 dims: -1 }}
        output {{ name: "Y" data_type: TYPE_UINT8 dims: -1 }} {more}"#
    );
    ConfigDraft::from_text("config.pbtxt", text.as_bytes()).unwrap().config
}

pub fn model(text: &str, instances: Vec<Box<dyn Instance>>) -> Model {
    tuned_model(text, instances, Default::default())
}

pub fn tuned_model(
    more: &str,
    instances: Vec<Box<dyn Instance>>,
    latitude: scheduler::AutoTune,
) -> Model {
    let config = config(more);
    let folder = Path::new("");
    let lease = ModelLease::default();
    let signature = Arc::new(Signature::new(&config, folder).unwrap());
    let limits = QueueLimits { requests: 100, bytes: 1 << 20 };
    let context = StartContext {
        config: &config,
        signature: &signature,
        folder,
        version: 1,
        limits,
        limiter: None,
        lease: &lease,
        sequence_lanes: &Arc::default(),
        cancellation: &Default::default(),
        handover: &Default::default(),
        actual_groups: Default::default(),
    };
    let scheduler = scheduler::start(&context, instances, latitude).unwrap();
    Model {
        version: 1,
        config,
        signature,
        statistics: Arc::default(),
        engine: String::new(),
        load_duration: Default::default(),
        scheduler: scheduler.into(),
        instances: None,
        text: None,
        lease,
        cache: None,
        files: None,
    }
}

pub fn reply() -> (Reply, Responses) {
    let mut delivery = Delivery::new(Arc::new(Signature::new(&config(""), Path::new("")).unwrap()));
    delivery.outputs.push(RequestedOutput { name: "Y".into(), ..Default::default() });
    Reply::new(delivery, Arc::default())
}

fn row(name: &str, values: &[u8]) -> Vec<NamedTensor> {
    let shape = Shape::new([1, values.len()]).unwrap();
    vec![NamedTensor {
        name: name.into(),
        tensor: Tensor::new(DataType::Uint8, shape, values.to_vec()).unwrap(),
    }]
}

/// Returns a request with one row, for a model that batches.
pub fn request(values: &[u8]) -> Request {
    Request { inputs: row("X", values), ..Default::default() }
}

pub fn response(values: &[u8]) -> Response {
    Response { outputs: row("Y", values), ..Default::default() }
}

pub fn values(response: &Response) -> Vec<u8> {
    response.outputs[0].tensor.buffer().to_bytes().to_vec()
}

/// Waits for a request's one response, and returns its values.
pub fn answer(mut responses: Responses) -> Result<Vec<u8>> {
    match responses.wait() {
        Event::End(end) => end.map(|last| values(&last.unwrap())),
        Event::Response(_) => panic!("the model streamed"),
    }
}
