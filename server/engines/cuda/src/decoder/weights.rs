//! The weights that a decoder's program names, and their places on the GPU.

use despina_engine::{
    Program, StateShape,
    program::{Convolve, MatrixSpec, NormId, Op, ParameterId},
};
use despina_models::{Quantization, files::Tensors};
use despina_tensor::Result;

use super::kv_plan::{KvPlan, conv_width};
use crate::{
    kernels::Norm,
    memory::{Address, Partition},
    weights::WeightPlan,
};

/// The small tensors of a program, under its indices. Its matrices have its indices too.
pub struct Constants {
    norms: Vec<Norm>,
    /// A convolution's weight holds its bias too, and is padded like its input.
    parameters: Vec<Address>,
    /// Each RoPE's usual frequencies, and then those for long sequences.
    pub frequencies: Vec<Address>,
    pub state_pieces: Vec<Address>,
}

/// What a decoder's weights are read from.
#[derive(Clone, Copy)]
pub struct DecoderSource<'a> {
    pub program: &'a Program,
    pub tensors: &'a Tensors,
    pub quantization: Option<Quantization>,
    pub kv_plan: &'a KvPlan,
}

impl Constants {
    /// Returns a norm, or one that does nothing.
    pub fn norm(&self, id: impl Into<Option<NormId>>) -> Norm {
        id.into().map_or_else(Norm::default, |NormId(id)| self.norms[id])
    }

    /// Returns the address of a parameter, or null.
    pub fn parameter(&self, id: impl Into<Option<ParameterId>>) -> Address {
        id.into().map_or(Address::NULL, |ParameterId(id)| self.parameters[id])
    }
}

impl<'a> DecoderSource<'a> {
    /// Adds every weight to a plan that is empty.
    pub fn add_to(self, plan: &mut WeightPlan<'a>, partition: &mut Partition) -> Result<Constants> {
        let Self { program, tensors, kv_plan, .. } = self;
        for matrix in &program.matrices {
            self.add_matrix(matrix, plan, partition)?;
        }
        let norms = program.norms.iter().map(|norm| Norm {
            weight: plan.add_constant(partition, norm.size, move || norm.read_weight(tensors)),
            epsilon: norm.epsilon,
            size: norm.size as u32,
        });
        let norms = norms.collect();
        let parameters = program.parameters.iter().map(|parameter| {
            plan.add_constant(partition, parameter.shape.iter().product(), move || {
                parameter.read(tensors)
            })
        });
        let mut parameters: Vec<_> = parameters.collect();
        for op in &program.ops {
            if let Op::Convolve(conv) = op {
                let (channels, taps) = self.conv_shape(conv);
                let count = conv_width(channels) * (taps + 1);
                parameters[conv.weight.0] =
                    plan.add_constant(partition, count, move || self.read_conv(conv));
            }
        }
        let frequencies = program.ropes.iter().map(|rope| {
            let both =
                move || Ok([rope.frequencies_for(false), rope.frequencies_for(true)].concat());
            plan.add_constant(partition, 2 * rope.frequencies.len(), both)
        });
        let frequencies = frequencies.collect();
        let state_pieces = kv_plan
            .states
            .iter()
            .map(|pieces| plan.add_constant(partition, pieces.len(), move || Ok(pieces.clone())));
        Ok(Constants { norms, parameters, frequencies, state_pieces: state_pieces.collect() })
    }

    fn add_matrix(
        self,
        matrix: &MatrixSpec,
        plan: &mut WeightPlan<'a>,
        partition: &mut Partition,
    ) -> Result<usize> {
        let quantization = self.quantization;
        match matrix {
            MatrixSpec::Concatenated(parts) => {
                plan.add_concatenated(partition, parts, quantization)
            }
            MatrixSpec::Router(parts) => plan.add_concatenated(partition, parts, None),
            MatrixSpec::Vocabulary(table) => {
                // The logits lose far more from 4 bits than any one layer does, so their matrix gets 8.
                plan.add_concatenated(partition, [table], quantization.map(|_| Quantization::Q8_0))
            }
            MatrixSpec::Stack(stack) => {
                plan.add_stack(partition, stack.iter().map(|matrix| [matrix]), false, quantization)
            }
            MatrixSpec::GateUp { pairs, .. } => {
                plan.add_stack(partition, pairs.iter().map(<[_; 2]>::each_ref), true, quantization)
            }
        }
    }

    fn conv_shape(self, conv: &Convolve) -> (&'a [usize], usize) {
        let StateShape::Conv { channels, taps } = &self.program.kv_layout.states[conv.state.0]
        else {
            unreachable!("a convolution names a state of its own kind")
        };
        (channels, *taps)
    }

    /// Returns each channel's taps and then its bias. The padding after each part gets zeros.
    fn read_conv(self, conv: &Convolve) -> Result<Vec<f32>> {
        let (channels, taps) = self.conv_shape(conv);
        let read = |ParameterId(id)| self.program.parameters[id].read(self.tensors);
        let weights = read(conv.weight)?;
        let biases = conv.bias.map(read).transpose()?;
        let mut stored = weights.chunks(taps).enumerate();
        let mut packed = Vec::new();
        for (part, &count) in channels.iter().enumerate() {
            for (channel, weights) in stored.by_ref().take(count) {
                packed.extend_from_slice(weights);
                packed.push(biases.as_ref().map_or(0.0, |biases| biases[channel]));
            }
            packed.resize(conv_width(&channels[..=part]) * (taps + 1), 0.0);
        }
        Ok(packed)
    }
}
