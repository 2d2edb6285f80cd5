//! Takes a batch through a delta-net layer's convolution and recurrent state.

use mlx_rs::error::Result;
use mlx_rs::{Array, ops};

use super::batch::{Batch, each_sequence};
use super::layout::Slots;
use crate::backend::metal::MAX_SEQUENCES;
use crate::layers::{DeltaKernels, DeltaNet, DeltaProjections};
use crate::ops::ArrayExt;

impl Batch<'_, '_> {
    /// Gives what each token reads from the state: `[tokens, heads, value_dim]`.
    pub fn recur(&mut self, layer: &DeltaNet, x: &DeltaProjections, slots: Slots) -> Result<Array> {
        match layer.spec.kernels(x.qkv.dtype()) {
            Some(kernels) => self.recur_together(layer, x, slots, &kernels),
            None => self.recur_apart(layer, x, slots),
        }
    }

    /// Two launches for every eight sequences.
    fn recur_together(
        &mut self,
        layer: &DeltaNet,
        x: &DeltaProjections,
        slots: Slots,
        (convolution, rule): &DeltaKernels,
    ) -> Result<Array> {
        let taps = layer.taps()?;
        each_sequence(self.sequences.chunks_mut(MAX_SEQUENCES), |group| {
            let first = group[0].rows.start;
            let x = x.rows(first..group[group.len() - 1].rows.end)?;
            let (mut windows, mut states) = (Vec::new(), Vec::new());
            for sequence in group.iter_mut() {
                let (state, tokens) = (&mut *sequence.segment.state, sequence.rows.len() as i32);
                windows.push((state.recents[slots.recent].take(x.qkv.dtype())?, tokens));
                states.push((state.memories[slots.memory].take()?, tokens));
            }
            let (heads, new_windows) = convolution.run([&x.qkv, &taps], &windows)?;
            let inputs = x.rule_inputs(heads);
            let (read, new_states) = rule.run(&inputs, &states)?;
            let before = windows.into_iter().zip(states);
            let after = new_windows.into_iter().zip(new_states);
            for (sequence, (((window, _), (cells, _)), after)) in
                group.iter_mut().zip(before.zip(after))
            {
                let state = &mut *sequence.segment.state;
                let (recent, memory) =
                    (&mut state.recents[slots.recent], &mut state.memories[slots.memory]);
                (recent.rows, memory.cells) = (Some(after.0), Some(after.1));
                if sequence.segment.is_tentative {
                    let rows = sequence.rows.start - first..sequence.rows.end - first;
                    let fresh = x.qkv.narrow(0, rows.clone())?.narrow(1, 0..window.dim(1))?;
                    recent.keep_for_undo(ops::concatenate(&[window, fresh], 0)?);
                    memory.keep_for_undo(cells, inputs.rows(rows)?);
                }
            }
            Ok(self.pacer.note(read))
        })
    }

    /// By the back end's own operations, one sequence and one run of its tokens at a time.
    fn recur_apart(
        &mut self,
        layer: &DeltaNet,
        x: &DeltaProjections,
        slots: Slots,
    ) -> Result<Array> {
        let (spec, taps, pacer) = (layer.spec, layer.taps()?, &mut self.pacer);
        let at_once = spec.tokens_at_once(pacer.device) as i32;
        each_sequence(&mut self.sequences, |sequence| {
            let all = sequence.rows.clone();
            each_sequence(all.clone().step_by(at_once as usize), |start| {
                let own = x.rows(start..all.end.min(start + at_once))?;
                let qkv = own.qkv.narrow(1, 0..spec.channels())?;
                pacer.spend(spec.run_bytes(qkv.dim(0) as u64, pacer.device))?;
                let window = sequence.extend_recent(slots.recent, &qkv, pacer)?;
                let inputs = own.rule_inputs(spec.heads(&window, &taps)?);
                let memory = &mut sequence.segment.state.memories[slots.memory];
                let read = memory.run(inputs, sequence.segment.is_tentative)?;
                memory.cells.iter().for_each(|cells| drop(pacer.note(cells.clone())));
                Ok(pacer.note(read))
            })
        })
    }
}
