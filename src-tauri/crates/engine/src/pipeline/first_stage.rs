//! The borrower's side. It schedules and samples as for any model, but a sequence joins a step only once
//! every lender has reserved memory for it.

use std::rc::Rc;
use std::time::{Duration, Instant};

use perch_models::{Placement, wait};
use perch_peers::{Inbound, Order, Outbox, Report, StepRow, ring};
use tokio::sync::mpsc::UnboundedReceiver;

use super::FromLender;
use crate::batch::{Batch, Context, measure_step};
use crate::headroom::Headroom;
use crate::sequence::{Borrowing, Sequence};
use crate::step::{self, Progress};
use crate::{Error, Result, Stage, sampler};

/// A lender that stops as a whole falls silent, which its link notices within seconds. This is for one
/// whose device alone hangs.
const LONGEST_STEP: Duration = Duration::from_secs(120);

/// A step that the lenders are running.
struct Away {
    since: Instant,
    /// The sequences that get a token from it, in order.
    sampled: Vec<u64>,
    lenders_done: usize,
    result: Option<Vec<u8>>,
}

pub(crate) struct FirstStage {
    urls: Vec<String>,
    lenders: Rc<[Outbox<Order>]>,
    inbox: UnboundedReceiver<FromLender>,
    away: Option<Away>,
    /// Once it is set, every sequence fails with it.
    lost: Option<Error>,
    last_sequence: u64,
}

impl FirstStage {
    pub fn new(
        lenders: Vec<(String, Outbox<Order>)>,
        inbox: UnboundedReceiver<FromLender>,
    ) -> Self {
        let (urls, lenders): (_, Vec<_>) = lenders.into_iter().unzip();
        Self { urls, lenders: lenders.into(), inbox, away: None, lost: None, last_sequence: 0 }
    }

    /// For a new sequence.
    pub fn enrol(&mut self) -> Borrowing {
        self.last_sequence += 1;
        Borrowing::new(self.last_sequence, self.lenders.clone())
    }

    pub fn advance(
        &mut self,
        mut sequences: Vec<&mut Sequence>,
        context: Context,
        headroom: &mut Headroom,
    ) -> Progress {
        self.read_reports(&mut sequences);
        if let Some(away) = self.away.take_if(|away| away.since.elapsed() > LONGEST_STEP) {
            let url = &self.urls[away.lenders_done.min(self.urls.len() - 1)];
            self.give_up(Error::Outage(format!(
                "Peer {url}: A step took more than {LONGEST_STEP:?}"
            )));
        }
        if let Some(error) = &self.lost {
            let mut progress = Progress::Waiting;
            for sequence in
                sequences.into_iter().filter(|own| own.is_away() || own.outcome.is_none())
            {
                sequence.come_back();
                sequence.fail(error.clone());
                progress = Progress::Worked;
            }
            return progress;
        }
        let is_back = |away: &mut Away| {
            away.lenders_done == self.lenders.len()
                && away.result.is_some() != away.sampled.is_empty()
        };
        if let Some(away) = self.away.take_if(is_back) {
            finish_step(away, sequences, context);
            return Progress::Worked;
        }
        if self.away.is_some() {
            return Progress::Waiting;
        }
        let mut worked = step::restore_prefixes(&mut sequences, context);
        sequences.iter_mut().for_each(|sequence| worked |= sequence.agree_on_prefix());
        let run = |batch: Batch, _| self.begin_step(batch, context);
        step::run_batch(sequences, context, headroom, run).or_worked(worked)
    }

    fn give_up(&mut self, error: Error) {
        self.lost.get_or_insert(error);
        self.lenders.iter().for_each(|lender| lender.send(&Order::End));
    }

    fn read_reports(&mut self, sequences: &mut [&mut Sequence]) {
        while let Ok((lender, packet)) = self.inbox.try_recv() {
            let url = &self.urls[lender];
            match packet {
                Ok(Inbound::Message(Report::Ready { sequence, past, tokens })) => {
                    if let Some(own) = find(sequences, sequence) {
                        own.set_ready(lender, past, tokens);
                    }
                }
                Ok(Inbound::Message(Report::Failed { sequence, problem })) => {
                    if let Some(own) = find(sequences, sequence).filter(|own| own.outcome.is_none())
                    {
                        own.fail(Error::Peer(problem.of_peer(url)));
                    }
                }
                Ok(Inbound::Message(Report::Stepped)) => {
                    self.away.iter_mut().for_each(|away| away.lenders_done += 1);
                }
                Ok(Inbound::Activations(bytes)) if let Some(away) = &mut self.away => {
                    away.result = Some(bytes);
                }
                Err(problem) => {
                    self.lost.get_or_insert(Error::Outage(problem.of_peer(url).message));
                }
                Ok(_) => {}
            }
        }
    }

    fn begin_step(&mut self, mut batch: Batch, context: Context) {
        let decoder = batch[0].0.decoder.clone();
        let (mut rows, mut output) = (Vec::new(), None);
        let (ran, _) = measure_step(&mut batch, context, |batch| {
            let numbers: Vec<_> = batch.iter().filter_map(|(own, _)| own.number()).collect();
            let mut segments: Vec<_> =
                batch.iter_mut().map(|(own, count)| own.segment(*count)).collect();
            for (segment, sequence) in segments.iter().zip(numbers) {
                let Placement { positions, image_spans } = decoder.placement(segment);
                let (tokens, wants_logits) = (segment.tokens.to_vec(), segment.outputs > 0);
                let saves_checkpoint = false;
                rows.push(StepRow {
                    sequence,
                    tokens,
                    positions,
                    image_spans,
                    wants_logits,
                    saves_checkpoint,
                });
            }
            output = decoder.run_stage(&mut segments, None)?;
            Ok(wait(output.iter().chain(batch.iter().flat_map(|(own, _)| own.state().arrays())))?)
        });
        // The lenders have heard nothing of it yet, so the model's other requests can go on.
        if let Err(error) = ran {
            return batch.into_iter().for_each(|(sequence, _)| sequence.fail(error.clone()));
        }
        let bytes = match output.as_ref().map(ring::send).transpose() {
            Ok(bytes) => bytes.unwrap_or_default(),
            Err(exception) => return self.give_up(exception.into()),
        };
        for ((sequence, _), row) in batch.iter_mut().zip(&mut rows) {
            row.saves_checkpoint = sequence.checkpoint_is_due();
            sequence.go_away();
        }
        let sampled = rows.iter().filter(|row| row.wants_logits).map(|row| row.sequence).collect();
        self.away = Some(Away { since: Instant::now(), sampled, lenders_done: 0, result: None });
        let step = Order::Step(rows);
        self.lenders.iter().for_each(|lender| lender.send(&step));
        self.lenders[0].send_activations(bytes);
        for (sequence, _) in batch.into_iter().filter(|(own, _)| own.checkpoint_is_due()) {
            context.options.saving(|| sequence.save_checkpoint());
        }
    }
}

fn find<'s>(sequences: &'s mut [&mut Sequence], number: u64) -> Option<&'s mut Sequence> {
    sequences.iter_mut().map(|own| &mut **own).find(|own| own.number() == Some(number))
}

fn finish_step(away: Away, mut sequences: Vec<&mut Sequence>, context: Context) {
    sequences.retain(|sequence| sequence.is_away());
    let is_sampled =
        |own: &&mut &mut Sequence| own.number().is_some_and(|own| away.sampled.contains(&own));
    let mut sampled: Vec<_> =
        sequences.iter_mut().filter(is_sampled).map(|own| &mut **own).collect();
    if let Some(result) = away.result
        && let Err(error) = context.options.guarded(Stage::Decode, || sample(result, &mut sampled))
    {
        sampled.into_iter().for_each(|sequence| sequence.fail(error.clone()));
    }
    for sequence in sequences {
        sequence.come_back();
        sequence.advanced();
    }
}

fn sample(result: Vec<u8>, sequences: &mut [&mut Sequence]) -> Result<()> {
    let decoder = sequences[0].decoder.clone();
    let result =
        ring::receive(result, decoder.stage_result_shape(sequences.len()), decoder.dtype())?;
    let logits = decoder.stage_logits(&result)?;
    let rows: Vec<_> = sequences.iter().flat_map(|sequence| sequence.rows(1)).collect();
    let samples = sampler::sample(&logits, &rows)?;
    wait(samples.arrays())?;
    for (row, sequence) in sequences.iter_mut().enumerate() {
        sequence.record(&samples, (&logits, row..row + 1));
    }
    Ok(())
}
