//! Turns the input arguments of `despina infer` into a request's tensors.

use std::{
    fs,
    io::{self, Read},
    iter,
    path::Path,
};

use despina_base::spelling;
use despina_client::{ModelMetadata, Request, Tensor};
use despina_tensor::{Error, Quoted, Result, Shape};
use serde_json::{Map, Value};

use super::{client_error, json, npy};

/// Adds what one argument holds to a request. The argument is `NAME=FILE.npy`, `NAME=JSON`, a JSON
/// file, or `-` for standard input.
pub fn add(request: Request, argument: &str, model: &ModelMetadata) -> Result<Request> {
    // A file may have `=` in its name.
    if let Some((name, value)) = argument.split_once('=')
        && !Path::new(argument).exists()
    {
        let tensor = tensor_from_argument(name, value, model).map_err(about_input(name))?;
        return Ok(request.input(name, tensor));
    }
    let object = json::read_object(argument, &read_file_or_stdin(argument)?)?;
    let is_v2_request = object["inputs"][0]["name"].is_string();
    if is_v2_request {
        add_v2_request(request, &object, model)
    } else {
        add_flat_object(request, &object, model)
    }
}

fn read_file_or_stdin(path: &str) -> Result<Vec<u8>> {
    let content = if path == "-" {
        let mut bytes = Vec::new();
        io::stdin().read_to_end(&mut bytes).map(|_| bytes)
    } else {
        fs::read(path)
    };
    content.map_err(|error| Error::invalid(format!("cannot read {}: {error}", Quoted(path))))
}

/// Makes the tensor for `NAME=VALUE`. A value that is not JSON is taken as a string.
fn tensor_from_argument(name: &str, value: &str, model: &ModelMetadata) -> Result<Tensor> {
    if value.ends_with(".npy") {
        return npy::read(read_file_or_stdin(value)?);
    }
    let spec = model.inputs.iter().find(|spec| spec.name == name);
    let is_text = spec.is_some_and(|spec| spec.data_type.byte_size().is_none());
    // For a BYTES input, `NAME=1.50` means just that text, and not a number.
    let data = json::parse(value).ok().filter(|data| !is_text || holds_only_strings(data));
    tensor_from_json(name, &data.unwrap_or(value.into()), &Value::Null, model)
}

fn holds_only_strings(data: &Value) -> bool {
    match data.as_array() {
        Some(items) => items.iter().all(holds_only_strings),
        None => data.is_string() && !json::has_non_finite(data),
    }
}

/// Adds the inputs of an object that maps their names to their values.
fn add_flat_object(mut request: Request, object: &Value, model: &ModelMetadata) -> Result<Request> {
    for (name, data) in members(object) {
        let tensor =
            tensor_from_json(name, data, &Value::Null, model).map_err(about_input(name))?;
        request = request.input(name, tensor);
    }
    Ok(request)
}

/// Adds the inputs, outputs, parameters and id of a request in the v2 protocol's JSON.
fn add_v2_request(mut request: Request, object: &Value, model: &ModelMetadata) -> Result<Request> {
    for input in items(&object["inputs"]) {
        let name = input["name"].as_str().unwrap_or_default();
        let tensor =
            tensor_from_json(name, &input["data"], input, model).map_err(about_input(name))?;
        request = request.input(name, tensor);
    }
    check_parameters(object)?;
    for name in items(&object["outputs"]).filter_map(|output| output["name"].as_str()) {
        request = request.output(name);
    }
    for (key, value) in members(&object["parameters"]) {
        request = request.parameter(key, value.clone());
    }
    if let Some(id) = object["id"].as_str() {
        request = request.id(id);
    }
    Ok(request)
}

/// Refuses the parameters of a v2 request that this command could not pass on.
fn check_parameters(object: &Value) -> Result<()> {
    if json::has_non_finite(&object["parameters"]) {
        return Err(Error::invalid("a parameter cannot be NaN or infinite; give it a number"));
    }
    let tensors = items(&object["inputs"]).chain(items(&object["outputs"]));
    for (key, _) in tensors.flat_map(|tensor| members(&tensor["parameters"])) {
        // `binary_data` only says how HTTP is to carry a tensor, so it can be left out.
        if key != "binary_data" {
            return Err(Error::unsupported(format!(
                "a tensor's parameter {} is not supported here; remove it",
                Quoted(key)
            )));
        }
    }
    Ok(())
}

/// Makes a tensor from its data in JSON.
///
/// `header` may have a `datatype` and a `shape`. Otherwise the type is the model's, and the shape is
/// that of the nested arrays, with ones in front to make up the model's rank.
fn tensor_from_json(
    name: &str,
    data: &Value,
    header: &Value,
    model: &ModelMetadata,
) -> Result<Tensor> {
    let spec = model.inputs.iter().find(|spec| spec.name == name).ok_or_else(|| {
        let known = model.inputs.iter().map(|spec| spec.name.as_str());
        Error::invalid("the model has no such input").with_advice(spelling::advice(name, known))
    })?;
    let data_type = header["datatype"].as_str().map_or(Ok(spec.data_type), str::parse)?;
    let shape = match &header["shape"] {
        Value::Null => {
            let sizes = nested_sizes(data)?;
            let missing_dimensions = spec.shape.len().saturating_sub(sizes.len());
            Shape::new(iter::repeat_n(1, missing_dimensions).chain(sizes))?
        }
        given => parse_shape(given)?,
    };
    let mut text = json::to_string(data);
    // For a BYTES input such as `sampling_parameters`, an object stands for the text of its JSON.
    if data_type.byte_size().is_none() && data.is_object() {
        text = Value::from(text).to_string();
    }
    let bytes = despina_v2::tensor_from_json(text.as_bytes(), data_type, &shape)?;
    Tensor::from_bytes(data_type, &shape, bytes).map_err(client_error)
}

fn parse_shape(given: &Value) -> Result<Shape> {
    let sizes: Option<Vec<i64>> =
        given.as_array().and_then(|sizes| sizes.iter().map(whole_number).collect());
    Shape::from_signed(
        &sizes.ok_or_else(|| Error::invalid("'shape' must be an array of integers"))?,
    )
}

/// Reads an integer. It accepts `2.0` too, since some programs write every number with a point.
fn whole_number(value: &Value) -> Option<i64> {
    let is_whole = |number: &f64| number.fract() == 0.0;
    value.as_i64().or_else(|| value.as_f64().filter(is_whole).map(|number| number as i64))
}

/// Returns the length of the arrays at each depth, outermost first.
fn nested_sizes(data: &Value) -> Result<Vec<usize>> {
    let Some(rows) = data.as_array() else { return Ok(Vec::new()) };
    let row_sizes = rows.first().map_or(Ok(Vec::new()), nested_sizes)?;
    if !rows.iter().all(|row| nested_sizes(row).is_ok_and(|sizes| sizes == row_sizes)) {
        return Err(Error::invalid("its rows differ in length; pad them to one"));
    }
    Ok(iter::once(rows.len()).chain(row_sizes).collect())
}

/// Returns an array's items, or nothing for any other value.
fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

/// Returns an object's members, or nothing for any other value.
fn members(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flat_map(Map::iter)
}

/// Returns a function that puts an input's name in front of an error.
fn about_input(name: &str) -> impl Fn(Error) -> Error {
    move |error| error.context(format_args!("input {}", Quoted(name)))
}
