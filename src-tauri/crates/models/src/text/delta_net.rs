//! Takes a batch through a delta-net layer's convolution and recurrent state.

use mlx_rs::error::Result;
use mlx_rs::{Array, ops};

use super::batch::{Batch, each_sequence};
use super::layout::Slots;
use crate::backend::metal::MAX_SEQUENCES;
use crate::layers::{DeltaKernels, DeltaNet, DeltaProjections};
use crate::ops::ArrayExt;

impl Batch<'_, '_> {
    /// Returns the delta rule's output, `[tokens, heads, value_dim]`, and updates each sequence's
    /// state.
    pub fn run_delta_net(
        &mut self,
        layer: &DeltaNet,
        x: &DeltaProjections,
        slots: Slots,
    ) -> Result<Array> {
        match layer.spec.kernels(x.qkv.dtype()) {
            Some(kernels) => self.run_delta_net_batched(layer, x, slots, &kernels),
            None => self.run_delta_net_by_sequence(layer, x, slots),
        }
    }

    /// With the Metal kernels: two launches for every eight sequences.
    fn run_delta_net_batched(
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
                windows.push((state.conv_states[slots.conv_state].take(x.qkv.dtype())?, tokens));
                states.push((state.recurrent_states[slots.recurrent_state].take()?, tokens));
            }
            let (heads, new_windows) = convolution.run([&x.qkv, &taps], &windows)?;
            let inputs = x.rule_inputs(heads);
            let (read, new_states) = rule.run(&inputs, &states)?;
            let before = windows.into_iter().zip(states);
            let after = new_windows.into_iter().zip(new_states);
            for (sequence, (((window, _), (matrix, _)), after)) in
                group.iter_mut().zip(before.zip(after))
            {
                let state = &mut *sequence.segment.state;
                let (conv_state, recurrent_state) = (
                    &mut state.conv_states[slots.conv_state],
                    &mut state.recurrent_states[slots.recurrent_state],
                );
                (conv_state.rows, recurrent_state.matrix) = (Some(after.0), Some(after.1));
                if sequence.segment.is_speculative {
                    let rows = sequence.rows.start - first..sequence.rows.end - first;
                    let fresh = x.qkv.narrow(0, rows.clone())?.narrow(1, 0..window.dim(1))?;
                    conv_state.keep_for_undo(ops::concatenate(&[window, fresh], 0)?);
                    recurrent_state.keep_for_undo(matrix, inputs.rows(rows)?);
                }
            }
            Ok(self.pacer.add_result(read))
        })
    }

    /// Without them: one sequence at a time, and a bounded number of its tokens.
    fn run_delta_net_by_sequence(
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
                let window = sequence.extend_conv_state(slots.conv_state, &qkv, pacer)?;
                let inputs = own.rule_inputs(spec.heads(&window, &taps)?);
                let recurrent_state =
                    &mut sequence.segment.state.recurrent_states[slots.recurrent_state];
                let read = recurrent_state.run(inputs, sequence.segment.is_speculative)?;
                recurrent_state
                    .matrix
                    .iter()
                    .for_each(|matrix| drop(pacer.add_result(matrix.clone())));
                Ok(pacer.add_result(read))
            })
        })
    }
}
