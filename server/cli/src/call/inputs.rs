//! The inputs of `despina infer`.

use std::{
    fs,
    io::{self, Read},
    path::Path,
};

use despina_client::{ModelMetadata, Request, Tensor};
use despina_core::spelling;
use despina_tensor::{Error, Quoted, Result, Shape};
use serde_json::Value;

use super::{failed, json, npy};

pub fn add(request: Request, argument: &str, model: &ModelMetadata) -> Result<Request> {
    let unreadable = |path: &str, error: io::Error| {
        Error::invalid(format!("cannot read {}: {error}", Quoted(path)))
    };
    let Some((name, value)) = argument.split_once('=').filter(|_| !Path::new(argument).exists())
    else {
        let mut bytes = Vec::new();
        let read = match argument {
            "-" => io::stdin().read_to_end(&mut bytes),
            path => fs::File::open(path).and_then(|mut file| file.read_to_end(&mut bytes)),
        };
        read.map_err(|error| unreadable(argument, error))?;
        return add_object(request, json::read_object(argument, &bytes)?, model);
    };
    let tensor = match value.ends_with(".npy") {
        true => fs::read(value).map_err(|error| unreadable(value, error)).and_then(npy::read),
        false => {
            let spec = model.inputs.iter().find(|spec| spec.name == name);
            let is_text = spec.is_some_and(|spec| spec.data_type.byte_size().is_none());
            // For BYTES, `NAME=1.50` means just that text.
            let data = json::parse(value).ok().filter(|data| !is_text || holds_only_strings(data));
            from_json(name, &data.unwrap_or(value.into()), &Value::Null, model)
        }
    };
    Ok(request.input(
        name,
        tensor.map_err(|error| error.context(format_args!("input {}", Quoted(name))))?,
    ))
}

fn holds_only_strings(data: &Value) -> bool {
    match data.as_array() {
        Some(items) => items.iter().all(holds_only_strings),
        None => data.is_string() && !json::has_non_finite(data),
    }
}

fn add_object(mut request: Request, object: Value, model: &ModelMetadata) -> Result<Request> {
    let is_v2 = object["inputs"][0]["name"].is_string();
    let members = |value: &Value| value.as_object().cloned().unwrap_or_default();
    let list = |key: &str| object[key].as_array().cloned().unwrap_or_default();
    let inputs: Vec<(String, Value, Value)> = match is_v2 {
        true => Vec::from_iter(list("inputs").into_iter().map(|it| {
            (it["name"].as_str().unwrap_or_default().to_owned(), it["data"].clone(), it)
        })),
        false => {
            members(&object).into_iter().map(|(name, data)| (name, data, Value::Null)).collect()
        }
    };
    for (name, data, head) in inputs {
        let tensor = from_json(&name, &data, &head, model)
            .map_err(|error| error.context(format_args!("input {}", Quoted(&name))))?;
        request = request.input(name, tensor);
    }
    if is_v2 {
        if json::has_non_finite(&object["parameters"]) {
            return Err(Error::invalid("a parameter cannot be NaN or infinite; give it a number"));
        }
        let tensors = [list("inputs"), list("outputs")].concat();
        let mut keys = tensors.iter().flat_map(|it| members(&it["parameters"])).map(|(key, _)| key);
        if let Some(key) = keys.find(|key| key != "binary_data") {
            let problem =
                format!("a tensor's parameter {} is not supported here; remove it", Quoted(&key));
            return Err(Error::unsupported(problem));
        }
        request = list("outputs")
            .iter()
            .filter_map(|it| it["name"].as_str())
            .fold(request, Request::output);
        request = members(&object["parameters"])
            .into_iter()
            .fold(request, |request, (key, value)| request.parameter(key, value));
        request = object["id"].as_str().into_iter().fold(request, Request::id);
    }
    Ok(request)
}

/// `head` may have the `datatype` and the `shape`. Otherwise the type is the model's, and the shape
/// is that of the nesting, with ones in front to make up the model's rank.
fn from_json(name: &str, data: &Value, head: &Value, model: &ModelMetadata) -> Result<Tensor> {
    let spec = model.inputs.iter().find(|spec| spec.name == name).ok_or_else(|| {
        Error::invalid(format!(
            "the model has no such input; {}",
            spelling::advice(name, model.inputs.iter().map(|spec| spec.name.as_str()))
        ))
    })?;
    let data_type = head["datatype"].as_str().map_or(Ok(spec.data_type), str::parse)?;
    let shape = match &head["shape"] {
        Value::Null => {
            let nesting = nesting(data)?;
            Shape::new(
                std::iter::repeat_n(1, spec.shape.len().saturating_sub(nesting.len()))
                    .chain(nesting),
            )?
        }
        given => {
            let sizes = given.as_array().and_then(|all| all.iter().map(whole_number).collect());
            let sizes: Vec<_> =
                sizes.ok_or_else(|| Error::invalid("'shape' must be an array of integers"))?;
            Shape::from_signed(&sizes)?
        }
    };
    // An object is the text of its JSON, as for `sampling_parameters`.
    let is_text = data_type.byte_size().is_none() && data.is_object();
    let json = json::to_string(data);
    let json = if is_text { Value::from(json).to_string() } else { json };
    Tensor::from_bytes(
        data_type,
        &shape,
        despina_v2::tensor_from_json(json.as_bytes(), data_type, &shape)?,
    )
    .map_err(failed)
}

/// Some programs write every number with a point.
fn whole_number(value: &Value) -> Option<i64> {
    let is_whole = |number: &f64| number.fract() == 0.0;
    value.as_i64().or_else(|| value.as_f64().filter(is_whole).map(|number| number as i64))
}

fn nesting(data: &Value) -> Result<Vec<usize>> {
    let Some(items) = data.as_array() else { return Ok(Vec::new()) };
    let inner = items.first().map_or(Ok(Vec::new()), nesting)?;
    match items.iter().all(|item| nesting(item).is_ok_and(|own| own == inner)) {
        true => Ok([items.len()].into_iter().chain(inner).collect()),
        false => Err(Error::invalid("its rows differ in length; pad them to one")),
    }
}
