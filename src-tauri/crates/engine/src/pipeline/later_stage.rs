//! A lender's side. Its sequences have their own reservations and their own prefix cache, and run when
//! the borrower says.

use perch_models::{Placement, wait};
use perch_peers::{Inbound, Order, Outbox, Report, StepRow, ring};
use tokio::sync::mpsc::UnboundedReceiver;

use crate::batch::{Batch, Context, measure_step};
use crate::headroom::Headroom;
use crate::sequence::Sequence;
use crate::step::{self, Progress};
use crate::{Error, Result};

pub(crate) struct LaterStage {
    borrower: Outbox<Report>,
    inbox: UnboundedReceiver<Inbound<Order>>,
    /// The step whose activations have yet to come.
    rows: Vec<StepRow>,
}

impl LaterStage {
    pub fn new(borrower: Outbox<Report>, inbox: UnboundedReceiver<Inbound<Order>>) -> Self {
        Self { borrower, inbox, rows: Vec::new() }
    }

    pub fn advance(
        &mut self,
        mut sequences: Vec<&mut Sequence>,
        context: Context,
        headroom: &mut Headroom,
    ) -> Progress {
        let mut has_stepped = false;
        while let Ok(packet) = self.inbox.try_recv() {
            match packet {
                Inbound::Message(Order::Rewind { sequence, limit }) => {
                    let named = sequences.iter_mut().filter(|own| own.number() == Some(sequence));
                    named.for_each(|own| own.rewind(limit));
                }
                Inbound::Message(Order::Step(rows)) => self.rows = rows,
                Inbound::Message(_) => {}
                Inbound::Activations(input) => {
                    if let Err(error) = self.step(input, &mut sequences, context, headroom) {
                        // Later stages wait for this step, so the whole loan has to end.
                        self.borrower.send(&Report::Refused(error.into()));
                        self.inbox.close();
                        return Progress::Worked;
                    }
                    has_stepped = true;
                }
            }
        }
        let worked = step::restore_prefixes(&mut sequences, context) || has_stepped;
        let mut progress = Progress::Waiting;
        for sequence in sequences {
            if let Some(wanted) = sequence.unreserved_chunk() {
                match step::reserve(sequence, wanted, headroom) {
                    Ok(tokens) => self.borrower.send(&sequence.report_ready(tokens)),
                    Err(shortfall) => progress = Progress::Stalled(shortfall),
                }
            }
            sequence.report_failure().inspect(|report| self.borrower.send(report));
        }
        if has_stepped {
            self.borrower.send(&Report::Stepped);
        }
        progress.or_worked(worked)
    }

    fn step(
        &mut self,
        input: Vec<u8>,
        sequences: &mut [&mut Sequence],
        context: Context,
        headroom: &mut Headroom,
    ) -> Result<()> {
        let rows = std::mem::take(&mut self.rows);
        let mut batch: Batch = Vec::new();
        let mut unused: Vec<_> = sequences.iter_mut().map(|own| &mut **own).collect();
        for row in &rows {
            let place = unused.iter().position(|own| own.number() == Some(row.sequence));
            let sequence = unused.remove(place.ok_or(Error::Stopped)?);
            sequence.follow(&row.tokens)?;
            batch.push((sequence, row.tokens.len()));
        }
        let decoder = batch.first().ok_or(Error::Stopped)?.0.decoder.clone();
        headroom.adjust_buffer_cache(
            batch.iter().map(|(own, count)| own.temporary_bytes(*count)).sum(),
        );
        let placements: Vec<_> = rows
            .iter()
            .map(|row| Placement {
                positions: row.positions.clone(),
                image_spans: row.image_spans.clone(),
            })
            .collect();
        let (ran, _) = measure_step(&mut batch, context, |batch| {
            let shape = decoder.stage_input_shape(batch.iter().map(|(_, count)| count).sum());
            let input = ring::receive(input, shape, decoder.dtype())?;
            let mut segments: Vec<_> =
                batch.iter_mut().map(|(own, count)| own.segment(*count)).collect();
            for ((segment, row), placement) in segments.iter_mut().zip(&rows).zip(&placements) {
                (segment.placement, segment.outputs) = (Some(placement), row.wants_logits.into());
            }
            let output = decoder.run_stage(&mut segments, Some(input))?;
            wait(output.iter().chain(batch.iter().flat_map(|(own, _)| own.state().arrays())))?;
            let sent = output.as_ref().map(ring::send).transpose()?;
            sent.into_iter().for_each(|bytes| self.borrower.send_activations(bytes));
            Ok(())
        });
        for ((sequence, _), row) in batch.into_iter().zip(rows) {
            match &ran {
                Err(error) => sequence.fail(error.clone()),
                Ok(()) => sequence.advanced(),
            }
            if ran.is_ok() && row.saves_checkpoint {
                context.options.saving(|| sequence.save_checkpoint());
            }
        }
        ran
    }
}
