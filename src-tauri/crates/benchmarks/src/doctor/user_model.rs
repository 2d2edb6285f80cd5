//! The checks on the user's own model, as it is loaded.

use perch_pool::{
    AttachedFile, Bytes, ChatRequest, EmbedRequest, Kind, Message, RawInput, RerankRequest, Role,
    SpeechOptions, Stats, Ticket, TranscribeRequest,
};

use super::{CheckResult, check, pass_if};
use crate::pictures::{COLOURS, Picture};
use crate::report::{Check, CheckStatus};
use crate::target::{Answer, Target, follow_up};

pub(super) const CHECKS: usize = 4;
const REPLY_TOKENS: usize = 32;
/// Models that think whatever they are told need room to get to the answer.
const THINKING_TOKENS: usize = 1024;

struct ModelChecks<'a> {
    target: &'a Target,
    stats: Vec<Stats>,
}

pub(super) async fn run_checks(target: &Target, add: &mut (impl FnMut(Check) + Send)) {
    let named = |what: &str| format!("{}: {what}", target.name);
    if let Err(failure) = target.pool.load_beside_others(&target.name).await {
        return add(check(named("it loads"), Err(failure)));
    }
    if target.info.kind == Kind::Speech {
        return add(check(named("it answers"), transcribes(target).await));
    }
    if !target.chats() {
        return add(check(named("it answers"), embeds_or_reranks(target).await));
    }
    let mut checks = ModelChecks { target, stats: Vec::new() };
    add(check(named("it answers"), checks.answers().await));
    add(check(named("it sees a colour"), checks.sees().await));
    add(check(named("the cache hits"), checks.cache_hits().await));
    add(check(named("estimates cover peaks"), checks.estimates()));
}

/// Two seconds of beeps, which pass for speech as far as the model. The engine refuses logits that
/// are not numbers.
async fn transcribes(Target { pool, name, .. }: &Target) -> CheckResult {
    const RATE: u32 = 16_000;
    // A pitch of its own each time, so that no cache answers for the model.
    let pitch = 0.1 + fastrand::f32() / 10.0;
    let sample =
        |index: u32| ((index as f32 * pitch).sin() * (index / 4000 % 2 * 8000) as f32) as i16;
    let wav: [&[u8]; 9] = [
        b"RIFF",
        &(36 + 4 * RATE).to_le_bytes(),
        // PCM, one channel.
        b"WAVEfmt \x10\0\0\0\x01\0\x01\0",
        &RATE.to_le_bytes(),
        &(2 * RATE).to_le_bytes(),
        // Two bytes a sample, of 16 bits.
        b"\x02\0\x10\0",
        b"data",
        &(4 * RATE).to_le_bytes(),
        &Vec::from_iter((0..2 * RATE).flat_map(|index| sample(index).to_le_bytes())),
    ];
    let file = AttachedFile::from_reader(&wav.concat()[..], "beeps.wav")?;
    let request =
        TranscribeRequest { model: name.clone(), file, options: SpeechOptions::default() };
    let transcript = pool.transcribe(&Ticket::default().sparing(), &request, &|_, _| ()).await?;
    pass_if(transcript.seconds == 2.0, format!("it heard {:.1} s of beeps", transcript.seconds))
}

async fn embeds_or_reranks(Target { pool, name, info, .. }: &Target) -> CheckResult {
    let (model, text) = (name.clone(), "A bird sits on a branch.".to_owned());
    let numbers = if info.kind == Kind::Embedding {
        let request = EmbedRequest {
            model,
            inputs: vec![RawInput::Text(text)],
            dimensions: None,
            truncates: true,
        };
        pool.embed(&Ticket::default().sparing(), request).await?.results.concat()
    } else {
        let request = RerankRequest {
            model,
            query: "Where is the bird?".into(),
            documents: vec![text],
            instruction: None,
            truncates: true,
        };
        pool.rerank(&Ticket::default().sparing(), request).await?.results
    };
    let finite = numbers.iter().filter(|number| number.is_finite()).count();
    pass_if(
        finite > 0 && finite == numbers.len(),
        format!("{finite} of {} numbers are finite", numbers.len()),
    )
}

fn quoted(answer: &Answer) -> String {
    format!("{:?}", format!("{:.60}", answer.text.trim()))
}

impl ModelChecks<'_> {
    async fn ask(&mut self, request: ChatRequest) -> perch_pool::Result<Answer> {
        let answer = self.target.ask(request).await?;
        self.stats.push(answer.summary.stats.clone());
        Ok(answer)
    }

    async fn answers(&mut self) -> CheckResult {
        let question = Message::text(Role::User, "What is the capital of France?");
        let request = self.target.request(vec![question], REPLY_TOKENS);
        let answer = self.ask(ChatRequest { logprobs: Some(0), ..request }).await?;
        let is_finite = answer.tokens.iter().all(|token| token.chosen.logprob.is_finite());
        let fault = if is_finite { "" } else { ", from logits that are not finite" };
        pass_if(is_finite && !answer.tokens.is_empty(), format!("{}{fault}", quoted(&answer)))
    }

    /// Two colours, so that a model that sees nothing cannot guess right.
    async fn sees(&mut self) -> CheckResult {
        if self.target.info.kind != Kind::Vlm {
            return Ok((CheckStatus::Skip, "it is treated as an LLM".into()));
        }
        let (mut holds, mut said) = (true, Vec::new());
        for (name, [red, green, blue]) in &COLOURS[..2] {
            // A shade of its own each time, so that the tower runs and no cache answers for it.
            let shade = [red, green, blue].map(|level| level - fastrand::u8(..16));
            let message = Picture::Square(shade)
                .with_question("What colour is the square? Answer in one word.")?;
            let mut request = self.target.request(vec![message], REPLY_TOKENS);
            request.options.max_image_side = Some(Picture::MAX_SIDE);
            let mut answer = self.ask(request.clone()).await?;
            if answer.text.trim().is_empty() && answer.summary.reasoning_tokens > 0 {
                request.options.max_tokens = Some(THINKING_TOKENS as u32);
                answer = self.ask(request).await?;
            }
            holds &= answer.text.to_lowercase().contains(name);
            said.push(format!("{} for {name}", quoted(&answer)));
        }
        pass_if(holds, said.join(", "))
    }

    async fn cache_hits(&mut self) -> CheckResult {
        let message = self.target.fresh_message((self.target.window / 2).min(300)).await?;
        let first = self.ask(self.target.request(vec![message.clone()], 4)).await?;
        let caches = self.target.pool.cache_status();
        if caches.prefix_ram_budget_bytes + caches.disk_budget_bytes == 0 {
            return Ok((CheckStatus::Skip, "the prompt cache is off".into()));
        }
        let next = self.ask(self.target.request(follow_up(message, &first.text), 4)).await?.summary;
        let cached = next.stats.cached_tokens;
        pass_if(
            2 * cached >= first.summary.prompt_tokens,
            format!("{cached} of a follow-up's {} tokens were cached", next.prompt_tokens),
        )
    }

    fn estimates(&self) -> CheckResult {
        let share =
            |stats: &&Stats| stats.peak_bytes.saturating_mul(1000) / stats.predicted_bytes.max(1);
        match self.stats.iter().max_by_key(share) {
            None => Ok((CheckStatus::Skip, "no request ran".into())),
            Some(closest) => pass_if(
                self.stats.iter().all(|stats| stats.peak_bytes <= stats.predicted_bytes),
                format!(
                    "the closest of {} requests took {} of the {} estimated",
                    self.stats.len(),
                    Bytes(closest.peak_bytes),
                    Bytes(closest.predicted_bytes)
                ),
            ),
        }
    }
}
