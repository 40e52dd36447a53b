//! A model's inputs and outputs as its clients see them, and the check of a request against them.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use despina_base::spelling;
use despina_proto::{ModelConfig, ModelTensorReshape};
use despina_tensor::{DataType, Error, Quoted, Result, Shape, Tensor};

use crate::{
    Name, NamedTensor, Request, RequestedOutput, Response, classify, config,
    labels::{self, Labels},
    name_index::NameIndex,
};

/// The tensors that a model takes and returns, and how it wants to be called.
pub struct Signature {
    name: Name,
    max_batch_size: usize,
    /// Whether an input may come with a batch dimension of 1 that the config does not have.
    pub(crate) takes_batch_of_one: bool,
    /// Whether outputs that differ from the config pass, with a warning.
    pub(crate) has_loose_outputs: bool,
    /// See [`LoadPlan::keeps_order`](crate::backend::LoadPlan::keeps_order).
    pub(crate) keeps_order: bool,
    /// See [`LoadPlan::is_proxy`](crate::backend::LoadPlan::is_proxy).
    pub(crate) is_proxy: bool,
    /// See [`LoadPlan::separates_tenants`](crate::backend::LoadPlan::separates_tenants).
    pub(crate) separates_tenants: bool,
    is_decoupled: bool,
    inputs: TensorSpecs,
    outputs: TensorSpecs,
}

/// One input or output of a model.
pub struct TensorSpec {
    pub name: Name,
    pub data_type: DataType,
    /// The shape that clients see, with the batch dimension if there is one. -1 is any size.
    pub dims: Vec<i64>,
    /// The shape that the model sees instead, with the same wildcards in the same order.
    reshape: Option<Vec<i64>>,
    pub optional: bool,
    pub(crate) is_ragged: bool,
    pub(crate) labels: Labels,
    /// Whether the log has said that this output differs from the config.
    has_warned: AtomicBool,
}

/// All of a model's inputs, or all of its outputs, in the config's order.
struct TensorSpecs {
    /// "input" or "output", for errors.
    noun: &'static str,
    specs: Vec<TensorSpec>,
    positions: BTreeMap<Name, usize>,
}

impl Signature {
    /// Reads the signature from a config that has passed validation. Label files are read from `folder`.
    pub(crate) fn new(config: &ModelConfig, folder: &Path) -> Result<Self> {
        Self::with_labels(config, |file| match file {
            "" => Ok(Labels::default()),
            _ => labels::read(&folder.join(file)),
        })
    }

    /// Is [`Self::new`] with labels from `labels`, which is called with each output's
    /// `label_filename` in turn.
    pub(crate) fn with_labels(
        config: &ModelConfig,
        mut labels: impl FnMut(&str) -> Result<Labels>,
    ) -> Result<Self> {
        let batch = (config.max_batch_size > 0).then_some(-1);
        let with_batch = |dims: &[i64]| batch.into_iter().chain(dims.iter().copied()).collect();
        let ragged = config::ragged_names(config);
        let spec = |name: &str, data_type, dims, reshape: &Option<ModelTensorReshape>| {
            Ok::<_, Error>(TensorSpec {
                name: name.into(),
                data_type: config::tensor_data_type(data_type)
                    .ok_or_else(|| Error::invalid(format!("'{name}' has no data_type")))?,
                dims: with_batch(dims),
                reshape: reshape.as_ref().map(|reshape| with_batch(&reshape.shape)),
                optional: false,
                is_ragged: ragged.contains(name),
                labels: Labels::default(),
                has_warned: AtomicBool::new(false),
            })
        };
        let inputs = config.input.iter().map(|input| {
            let spec = spec(&input.name, input.data_type(), &input.dims, &input.reshape)?;
            Ok(TensorSpec { optional: input.optional, ..spec })
        });
        let outputs = config.output.iter().map(|output| {
            let spec = spec(&output.name, output.data_type(), &output.dims, &output.reshape)?;
            Ok(TensorSpec { labels: labels(&output.label_filename)?, ..spec })
        });
        Ok(Self {
            name: config.name.as_str().into(),
            max_batch_size: config.max_batch_size.max(0) as usize,
            takes_batch_of_one: false,
            has_loose_outputs: false,
            keeps_order: false,
            is_proxy: false,
            separates_tenants: false,
            is_decoupled: config.model_transaction_policy.is_some_and(|policy| policy.decoupled),
            inputs: TensorSpecs::new("input", inputs.collect::<Result<_>>()?),
            outputs: TensorSpecs::new("output", outputs.collect::<Result<_>>()?),
        })
    }

    /// Sets the labels of each output that has none to those that `inherited` has for its name.
    pub(crate) fn inherit_labels(&mut self, inherited: impl Fn(&str) -> Option<Labels>) {
        for spec in self.outputs.specs.iter_mut().filter(|spec| spec.labels.is_empty()) {
            spec.labels = inherited(&spec.name).unwrap_or_default();
        }
    }

    pub fn name(&self) -> &Name {
        &self.name
    }

    pub fn is_batched(&self) -> bool {
        self.max_batch_size > 0
    }

    pub fn inputs(&self) -> &[TensorSpec] {
        &self.inputs.specs
    }

    pub fn outputs(&self) -> &[TensorSpec] {
        &self.outputs.specs
    }

    pub fn find_input(&self, name: &str) -> Option<&TensorSpec> {
        self.inputs.positions.get(name).map(|&position| &self.inputs.specs[position])
    }

    pub(crate) fn output(&self, name: &str) -> Result<&TensorSpec> {
        self.outputs.find(name)
    }

    pub(crate) fn input(&self, name: &str) -> Result<&TensorSpec> {
        self.inputs.find(name)
    }

    /// For a model that may return what it likes, warns of each output that is missing or differs
    /// from the config. Each output is reported once.
    pub(crate) fn warn_of_loose_outputs(&self, wanted: &[RequestedOutput], response: &Response) {
        if !self.has_loose_outputs {
            return;
        }
        let given = NameIndex::new(&response.outputs, |output| &output.name);
        let specs = wanted.iter().filter_map(|output| self.output(&output.name).ok());
        for spec in specs.filter(|spec| !spec.has_warned.load(Relaxed)) {
            let TensorSpec { name, data_type, .. } = spec;
            let dims = spec.own_dims();
            let problem = match given.find(name).map(|output| &output.tensor) {
                Some(tensor) if tensor.data_type() == *data_type && fits(tensor.shape(), dims) => {
                    continue;
                }
                // A decoupled model may spread its outputs over several responses.
                None if self.is_decoupled => continue,
                Some(tensor) => {
                    format!("is {} {}, and is passed on so", tensor.data_type(), tensor.shape())
                }
                None => "was left out".to_owned(),
            };
            if !spec.has_warned.swap(true, Relaxed) {
                tracing::warn!(
                    "model '{}': output '{name}' {problem}, though the config has {data_type} {dims:?}",
                    self.name
                );
            }
        }
    }

    /// Puts inputs in the config's order. The server does this to the requests that it makes up
    /// itself, which have no caller's order for a model to see.
    pub fn sort_inputs(&self, inputs: &mut [NamedTensor]) {
        inputs.sort_unstable_by_key(|input| self.inputs.positions.get(&input.name));
    }

    /// Checks a request and puts it in the form that [`Job`](crate::backend::Job) describes.
    /// Returns its number of rows.
    pub(crate) fn admit(&self, request: &mut Request) -> Result<usize> {
        self.order_inputs(&mut request.inputs)?;
        // The first input's name and number of rows, which every other input must match.
        let mut rows = None;
        for NamedTensor { name, tensor } in &mut request.inputs {
            let spec = self.inputs.find(name)?;
            if self.takes_batch_of_one
                && let [1, rest @ ..] = &**tensor.shape()
                && rest.len() == spec.dims.len()
            {
                tensor.reshape(Shape::new(rest.iter().copied())?)?;
            }
            spec.check(tensor, self.is_batched())?;
            if self.is_batched() {
                let (first, expected) = *rows.get_or_insert((&spec.name, tensor.shape()[0]));
                self.check_rows(name, tensor.shape()[0], first, expected)?;
            }
            if let Some(reshape) = &spec.reshape {
                tensor.reshape(carry_wildcards(tensor.shape(), &spec.dims, reshape)?)?;
            }
        }
        self.list_outputs(&mut request.outputs)?;
        Ok(rows.map_or(1, |(_, rows)| rows))
    }

    /// Checks that no input is missing, unknown or repeated, and sorts them if the model wants that.
    fn order_inputs(&self, inputs: &mut [NamedTensor]) -> Result<()> {
        if inputs.iter().map(|input| &input.name).eq(self.inputs().iter().map(|spec| &spec.name)) {
            return Ok(());
        }
        let given = self.inputs.which_are_named(inputs.iter().map(|input| &input.name))?;
        let missing: Vec<_> = (self.inputs().iter().zip(given))
            .filter(|(spec, given)| !given && !spec.optional)
            .map(|(spec, _)| format!("'{}' ({} {:?})", spec.name, spec.data_type, spec.dims))
            .collect();
        if !missing.is_empty() {
            return Err(Error::invalid(format!(
                "the request lacks input {}",
                missing.join(" and ")
            )));
        }
        if !self.keeps_order {
            self.sort_inputs(inputs);
        }
        Ok(())
    }

    fn check_rows(&self, name: &str, rows: usize, first: &str, expected: usize) -> Result<()> {
        if rows != expected {
            Err(Error::invalid(format!(
                "input '{name}' has a batch of {rows}, but input '{first}' has {expected}; they must be equal"
            )))
        } else if rows == 0 || rows > self.max_batch_size {
            Err(Error::invalid(format!(
                "input '{name}' has a batch of {rows}, but the model takes 1 to {} (max_batch_size)",
                self.max_batch_size
            )))
        } else {
            Ok(())
        }
    }

    /// Checks the requested outputs, or lists every output if the request names none.
    fn list_outputs(&self, outputs: &mut Vec<RequestedOutput>) -> Result<()> {
        if outputs.is_empty() {
            let every = self.outputs().iter().map(|spec| spec.name.clone());
            outputs.extend(every.map(RequestedOutput::named));
            return Ok(());
        }
        if self.outputs.which_are_named(outputs.iter().map(|output| &output.name)).is_err() {
            // Triton lets an output be named twice. That is harmless unless the two differ.
            let mut seen = BTreeSet::new();
            outputs.retain(|output| {
                output.classes > 0
                    || output.destination.is_some()
                    || seen.insert(output.name.clone())
            });
            self.outputs.which_are_named(outputs.iter().map(|output| &output.name))?;
        }
        for output in outputs.iter().filter(|output| output.classes > 0) {
            let TensorSpec { name, data_type, .. } = self.output(&output.name)?;
            if !classify::supports(*data_type) {
                return Err(Error::invalid(format!(
                    "classification needs a numeric output, but '{name}' is {data_type}"
                )));
            }
        }
        Ok(())
    }
}

impl TensorSpecs {
    fn new(noun: &'static str, specs: Vec<TensorSpec>) -> Self {
        let positions = specs
            .iter()
            .enumerate()
            .map(|(position, spec)| (spec.name.clone(), position))
            .collect();
        Self { noun, specs, positions }
    }

    fn find(&self, name: &str) -> Result<&TensorSpec> {
        self.position(name).map(|position| &self.specs[position])
    }

    fn position(&self, name: &str) -> Result<usize> {
        self.positions.get(name).copied().ok_or_else(|| {
            let known = spelling::list(self.specs.iter().map(|spec| spec.name.as_str()));
            Error::invalid(format!(
                "there is no {0} {1}; the {0}s are {known}",
                self.noun,
                Quoted(name)
            ))
        })
    }

    /// Returns for each tensor whether it is among `names`, each of which must be known and come once.
    fn which_are_named<'a>(
        &self,
        names: impl Iterator<Item = &'a Name>,
    ) -> Result<smallvec::SmallVec<[bool; 16]>> {
        let mut seen = smallvec::smallvec![false; self.specs.len()];
        for name in names {
            if std::mem::replace(&mut seen[self.position(name)?], true) {
                return Err(Error::invalid(format!("{} '{name}' is named twice", self.noun)));
            }
        }
        Ok(seen)
    }
}

impl TensorSpec {
    fn check(&self, tensor: &Tensor, batched: bool) -> Result<()> {
        let Self { name, data_type, dims, .. } = self;
        if tensor.data_type() != *data_type {
            return Err(Error::invalid(format!(
                "input '{name}' must be {data_type}, but {} was given",
                tensor.data_type()
            )));
        }
        if !fits(tensor.shape(), dims) {
            return Err(Error::invalid(format!(
                "input '{name}' must have shape {dims:?}{}, but {} was given",
                if batched { " with the batch first" } else { "" },
                tensor.shape()
            )));
        }
        Ok(())
    }

    /// Returns the shape that the model sees.
    pub(crate) fn own_dims(&self) -> &[i64] {
        self.reshape.as_ref().unwrap_or(&self.dims)
    }

    /// Undoes the config's `reshape` on an output. If `is_loose`, one that does not fit stays as it is.
    pub(crate) fn reshape_for_client(&self, tensor: &mut Tensor, is_loose: bool) -> Result<()> {
        match &self.reshape {
            None => Ok(()),
            Some(reshape) if fits(tensor.shape(), reshape) => {
                tensor.reshape(carry_wildcards(tensor.shape(), reshape, &self.dims)?)
            }
            Some(_) if is_loose => Ok(()),
            Some(reshape) => Err(Error::internal(format!(
                "the model gave shape {}, but the config's reshape expects {reshape:?}",
                tensor.shape()
            ))),
        }
    }
}

/// Returns whether a shape matches a pattern, in which -1 is any size.
pub(crate) fn fits(shape: &Shape, pattern: &[i64]) -> bool {
    shape.len() == pattern.len()
        && shape.signed().zip(pattern).all(|(dim, &want)| want == -1 || want == dim)
}

/// Returns the shape that fits `to`, with the sizes that `shape` has at the wildcards of `from`.
fn carry_wildcards(shape: &Shape, from: &[i64], to: &[i64]) -> Result<Shape> {
    let mut sizes = shape.iter().zip(from).filter(|(_, dim)| **dim == -1).map(|(size, _)| *size);
    Shape::new(to.iter().map(|&dim| match usize::try_from(dim) {
        Ok(fixed) => fixed,
        Err(_) => sizes.next().unwrap_or(1),
    }))
}
