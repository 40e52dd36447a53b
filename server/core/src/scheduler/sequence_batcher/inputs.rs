//! Completes a batch of steps with what the model needs and the callers do not send.

use std::sync::Arc;

use despina_proto::ModelSequenceBatching;
use despina_tensor::Result;
use parking_lot::Mutex;

use super::{
    controls::ControlInputs,
    implicit_state::{ImplicitStates, SequenceMemory, zeros},
};
use crate::{
    NamedTensor, Request, Responses, Sequence,
    backend::{Job, StartContext},
};

/// The inputs that the sequence batcher adds to each step.
pub(in crate::scheduler) struct ImplicitInputs {
    pub controls: ControlInputs,
    pub states: ImplicitStates,
}

impl ImplicitInputs {
    pub fn new(context: &StartContext<'_>, batching: &ModelSequenceBatching) -> Result<Self> {
        Ok(Self {
            controls: ControlInputs::new(context, batching),
            states: ImplicitStates::new(context, batching)?,
        })
    }

    /// Appends the controls and then the states to a job's inputs. The states that the model
    /// returns will go to `memory`.
    pub(super) fn add_to(&self, job: &mut Job, memory: &Arc<Mutex<SequenceMemory>>) {
        // Neither call can fail, since both succeeded when the job was submitted.
        if let Ok(sequence) = Sequence::read(&job.request.parameters)
            && let Ok(controls) = self.controls.tensors(&sequence)
        {
            job.request.inputs.extend(controls);
        }
        self.states.add_to(job, memory);
    }

    /// Puts a filler in each empty row of a batch, as the direct strategy needs. Returns the batch,
    /// and the fillers' responses. A filler counts as cancelled once its responses are dropped.
    pub(super) fn fill_empty_rows(&self, rows: Vec<Option<Job>>) -> (Vec<Job>, Vec<Responses>) {
        let mut fillers = Vec::new();
        let mut filler_responses = Vec::new();
        if let Some(template) = rows.iter().flatten().next() {
            for _ in rows.iter().filter(|row| row.is_none()) {
                if let Some((filler, responses)) = self.make_filler(template) {
                    fillers.push(filler);
                    filler_responses.push(responses);
                }
            }
        }
        let mut fillers = fillers.into_iter();
        let jobs = rows.into_iter().filter_map(|row| row.or_else(|| fillers.next())).collect();
        (jobs, filler_responses)
    }

    /// Makes a job that has no caller. Its inputs are zeros in the shapes of the template's, and
    /// its controls tell the model that the row is not ready.
    fn make_filler(&self, template: &Job) -> Option<(Job, Responses)> {
        let controls = self.controls.tensors(&Sequence::default()).ok()?;
        let blank_input = |NamedTensor { name, tensor }: &NamedTensor| {
            let tensor = match controls.iter().find(|control| control.name == *name) {
                Some(control) => control.tensor.clone(),
                None => zeros(tensor.data_type(), tensor.shape().clone()).ok()?,
            };
            Some(NamedTensor { name: name.clone(), tensor })
        };
        let inputs = template.request.inputs.iter().map(blank_input).collect::<Option<_>>()?;
        let (reply, responses) = template.reply.filler();
        let filler = Job { request: Request { inputs, ..Request::default() }, rows: 1, reply };
        Some((filler, responses))
    }
}
