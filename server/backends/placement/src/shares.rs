//! Computes how much of a GPU's memory each instance gets for its KV cache.

use despina_tensor::{Error, Result};

/// What one instance needs of a GPU's memory.
#[derive(Clone, Copy)]
pub struct MemoryDemand {
    /// The size of the weights and the working buffers.
    pub fixed_bytes: usize,
    pub kv: KvDemand,
}

/// What one instance can use of KV memory. The default is none, as for an encoder.
#[derive(Clone, Copy, Default)]
pub struct KvDemand {
    /// With less than this, the model is not worth running on the GPU.
    pub least_bytes: usize,
    /// What the model's whole context takes.
    pub context_bytes: usize,
    /// The model has no use for more than this.
    pub max_bytes: usize,
    /// The most that the whole instance may take of the GPU's total memory (`gpu_memory_utilization`).
    pub utilization: Option<f32>,
}

/// The bounds within which an instance's KV memory may be resized.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct KvBounds {
    pub guaranteed_bytes: usize,
    pub max_bytes: usize,
    /// Whether the user chose `max_bytes`. Such an instance gets spare memory before the others.
    pub is_chosen: bool,
}

impl MemoryDemand {
    /// Returns the demand of a reload, whose old copy is guaranteed `kept_bytes`. The context must not
    /// get shorter only because that copy is still there.
    pub(crate) fn keeping(mut self, kept_bytes: usize, total_bytes: usize) -> Self {
        let allowed_bytes = match self.kv.utilization {
            Some(utilization) => {
                share_of(total_bytes, utilization).saturating_sub(self.fixed_bytes)
            }
            None => usize::MAX,
        };
        let kept_bytes = kept_bytes.min(self.kv.context_bytes).min(allowed_bytes);
        self.kv.least_bytes = self.kv.least_bytes.max(kept_bytes);
        self
    }

    /// Returns the bounds of an instance for which a GPU has `room_bytes`, or says what is missing.
    pub(crate) fn bounds(&self, room_bytes: usize, total_bytes: usize) -> Result<KvBounds> {
        let KvDemand { least_bytes, context_bytes, mut max_bytes, utilization } = self.kv;
        let needed_bytes = self.fixed_bytes.saturating_add(least_bytes);
        let need = format!("the model needs {} MiB of GPU memory", needed_bytes.div_ceil(1 << 20));
        if let Some(utilization) = utilization {
            let allowed_bytes = share_of(total_bytes, utilization);
            if allowed_bytes < needed_bytes {
                let allowed = allowed_bytes >> 20;
                return Err(Error::invalid(format!(
                    "{need}, and a gpu_memory_utilization of {utilization} allows {allowed}"
                ))
                .with_advice("raise that, or use smaller or quantised weights"));
            }
            max_bytes = max_bytes.min(allowed_bytes - self.fixed_bytes);
        }
        if room_bytes < needed_bytes {
            return Err(Error::unavailable(format!(
                "{need}, and there is room for {} of the {}",
                room_bytes >> 20,
                total_bytes >> 20
            )));
        }
        let kv_room = room_bytes - self.fixed_bytes;
        let context_bytes = context_bytes.min(max_bytes);
        let guaranteed_bytes = if utilization.is_some() || context_bytes <= default_share(kv_room) {
            context_bytes.min(kv_room)
        } else {
            // A guarantee is never taken back, so a context that must be shortened anyway leaves
            // room for other models.
            (kv_room / 2).max(least_bytes)
        };
        Ok(KvBounds { guaranteed_bytes, max_bytes, is_chosen: utilization.is_some() })
    }
}

fn share_of(total_bytes: usize, utilization: f32) -> usize {
    (total_bytes as f64 * f64::from(utilization)) as usize
}

/// Returns how much of the spare memory KV caches take by default. The rest is for other backends
/// and other processes.
fn default_share(spare_bytes: usize) -> usize {
    spare_bytes / 10 * 9
}

/// Returns each instance's KV memory, when there are `spare_bytes` beyond their guarantees.
pub(crate) fn divide(instances: &[KvBounds], mut spare_bytes: usize) -> Vec<usize> {
    let mut sizes: Vec<_> = instances.iter().map(|bounds| bounds.guaranteed_bytes).collect();
    let appetite = |index: usize| instances[index].max_bytes - instances[index].guaranteed_bytes;
    for is_chosen in [true, false] {
        if !is_chosen {
            spare_bytes = default_share(spare_bytes);
        }
        let mut indices: Vec<_> =
            (0..instances.len()).filter(|&index| instances[index].is_chosen == is_chosen).collect();
        // The shares are equal, and what one instance cannot use goes to those after it.
        indices.sort_by_key(|&index| appetite(index));
        for (served, &index) in indices.iter().enumerate() {
            let share = appetite(index).min(spare_bytes / (indices.len() - served));
            sizes[index] += share;
            spare_bytes -= share;
        }
    }
    sizes
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the guarantee and the maximum of a model with 300 bytes of weights, on a GPU of 1,000.
    fn bounds(context_bytes: usize, utilization: Option<f32>, room: usize) -> Option<[usize; 2]> {
        let kv = KvDemand { least_bytes: 50, context_bytes, max_bytes: 5000, utilization };
        let bounds = MemoryDemand { fixed_bytes: 300, kv }.bounds(room, 1000).ok()?;
        Some([bounds.guaranteed_bytes, bounds.max_bytes])
    }

    #[test]
    fn a_context_is_guaranteed_whole_or_else_leaves_half_of_the_room() {
        assert_eq!(bounds(630, None, 1000), Some([630, 5000]));
        assert_eq!(bounds(631, None, 1000), Some([350, 5000]));
        assert_eq!(bounds(631, None, 350), Some([50, 5000]));
        assert_eq!(bounds(631, None, 349), None);
    }

    #[test]
    fn a_utilization_bounds_the_weights_and_the_cache_together() {
        assert_eq!(bounds(100, Some(0.5), 1000), Some([100, 200]));
        assert_eq!(bounds(900, Some(0.5), 1000), Some([200, 200]));
        assert_eq!(bounds(900, Some(1.0), 900), Some([600, 700]));
        assert_eq!(bounds(100, Some(0.25), 1000), None);
    }

    #[test]
    fn spare_memory_goes_first_to_chosen_sizes_and_then_in_equal_shares() {
        let of = |guaranteed_bytes, max_bytes, is_chosen| KvBounds {
            guaranteed_bytes,
            max_bytes,
            is_chosen,
        };
        let open = of(100, 9000, false);
        assert_eq!(divide(&[open], 1000), [1000]);
        assert_eq!(divide(&[open, of(0, 0, false), of(10, 9000, false)], 1000), [550, 0, 460]);
        assert_eq!(divide(&[open, of(10, 110, false)], 1000), [900, 110]);
        assert_eq!(divide(&[open, of(100, 900, true)], 1000), [280, 900]);
        assert_eq!(divide(&[open, of(100, 9000, true)], 1000), [100, 1100]);
    }
}
