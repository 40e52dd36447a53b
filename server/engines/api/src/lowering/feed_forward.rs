//! Lowers the part of a layer that works on each token alone.

use despina_models::spec::{FeedForward, GatedMlp, MixtureOfExperts, RmsNorm};

use super::{Join, Lowering, add_part};
use crate::program::{
    CombineExperts, Epilogue, MatmulInput, MatrixId, MatrixSpec, Op, Route, SharedOutput, Source,
};

impl Lowering {
    pub(super) fn add_feed_forward(
        &mut self,
        norm: &RmsNorm,
        network: &FeedForward,
        join: Join<'_>,
    ) {
        match network {
            FeedForward::Dense(mlp) => {
                let down = self.add_gate_up(norm, mlp);
                self.multiply_and_join(MatmulInput::Gated, down, join);
            }
            FeedForward::Experts(mixture) => {
                self.add_experts(norm, mixture);
                self.add_branch(join);
            }
        }
    }

    /// Adds the first half of a gated network. Returns the matrix of its second half.
    fn add_gate_up(&mut self, norm: &RmsNorm, mlp: &GatedMlp) -> MatrixId {
        let matrix = self.add_matrix(gate_up_of(std::slice::from_ref(mlp)));
        let feeds = self.add_projection(&mlp.down_proj);
        self.prepare(Source::Residual, Some(norm), matrix);
        self.push(Op::Matmul {
            input: MatmulInput::Prepared,
            matrix,
            then: Epilogue::Gate { feeds },
        });
        feeds
    }

    /// Adds the ops that leave a mixture's result in the branch.
    fn add_experts(&mut self, norm: &RmsNorm, mixture: &MixtureOfExperts) {
        let MixtureOfExperts { router, experts, input_norm, output_norm, shared } = mixture;
        let mut parts = Vec::new();
        let logits = add_part(&mut parts, &router.proj);
        let shared = shared.as_ref().map(|shared| {
            let matrix = self.add_gate_up(norm, &shared.mlp);
            self.push(Op::Matmul {
                input: MatmulInput::Gated,
                matrix,
                then: Epilogue::StoreBranch,
            });
            SharedOutput {
                norm: self.add_optional_norm(shared.output_norm.as_ref()),
                gate: shared.gate.as_ref().map(|gate| add_part(&mut parts, gate)),
            }
        });

        let router_norm = router.input_norm.as_ref().unwrap_or(norm);
        self.project_with(Source::Residual, Some(router_norm), MatrixSpec::Router(parts));
        let route = Route {
            logits,
            scoring: router.scoring,
            selection_bias: self.add_optional_parameter(router.selection_bias.as_ref()),
            groups: router.groups,
            top_k: router.top_k,
            normalizes: router.normalizes,
            scale: router.scale,
            expert_scales: self.add_optional_parameter(router.expert_scales.as_ref()),
        };
        self.push(Op::Route(route));

        let gate_up = self.add_matrix(gate_up_of(experts));
        let down = experts.iter().map(|expert| expert.down_proj.clone()).collect();
        let down = self.add_matrix(MatrixSpec::Stack(down));
        self.prepare(Source::Residual, Some(input_norm.as_ref().unwrap_or(norm)), gate_up);
        self.push(Op::RunExperts { gate_up, down });
        let norm = self.add_optional_norm(output_norm.as_ref());
        self.push(Op::CombineExperts(CombineExperts { norm, shared }));
    }
}

fn gate_up_of(networks: &[GatedMlp]) -> MatrixSpec {
    let pairs = networks.iter().map(|mlp| [mlp.gate_proj.clone(), mlp.up_proj.clone()]);
    MatrixSpec::GateUp { pairs: pairs.collect(), activation: networks[0].activation }
}
