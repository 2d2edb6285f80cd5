//! Asks questions with known answers, and counts the right ones.

mod grading;
mod reader;
mod suite;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use futures_util::{StreamExt, stream};
use perch_pool::{Code, FinishReason, Kind, Message, Result, Role, Ticket, blocking};
use serde::{Deserialize, Serialize};

pub use reader::MAX_FILE_BYTES;

use self::grading::Expected;
use crate::pictures::Picture;
use crate::report::{Graded, Score};
use crate::target::Target;
use crate::{Report, Reporter, within};

const AT_ONCE: usize = 4;
const MAX_GENERATED: u32 = 10_000;
/// A multiple of four, so that each piece decodes by itself.
const BASE64_PIECE_BYTES: usize = 64 << 10;
const THINKING_TOKENS: usize = 4096;

#[derive(Debug, Clone, Default, Serialize, Deserialize, specta::Type)]
pub struct AccuracyOptions {
    /// The user's own questions. Without a file, questions are generated.
    pub file: Option<QuestionFile>,
    pub limit: Option<u32>,
    pub seed: Option<u32>,
    pub max_tokens: Option<u32>,
    pub thinks: Option<bool>,
}

#[derive(Debug, Clone, Serialize, Deserialize, specta::Type)]
pub struct QuestionFile {
    pub name: String,
    pub base64: String,
}

#[derive(Debug, Clone, PartialEq)]
struct Question {
    category: String,
    prompt: String,
    picture: Option<Picture>,
    expected: Expected,
    max_tokens: usize,
}

impl QuestionFile {
    /// Fails, naming the line, unless every question can be read.
    pub fn checked(name: &str, bytes: &[u8]) -> Result<Self> {
        reader::read(name, bytes)?;
        Ok(Self { name: name.into(), base64: STANDARD.encode(bytes) })
    }

    /// `ticket` keeps the memory of the questions, and of their copies in the report.
    async fn read(self, target: &Target, ticket: &Ticket) -> Result<reader::QuestionSet> {
        reader::check_size(&self.name, self.base64.trim_end_matches('=').len() * 3 / 4)?;
        let estimate = move || {
            // A piece at a time, since nothing is reserved yet.
            let pieces = self.base64.as_bytes().chunks(BASE64_PIECE_BYTES);
            let bytes = pieces.map(|piece| Ok(reader::memory_bytes(&decode(piece)?)));
            bytes.sum::<Result<u64>>().map(|bytes| (bytes, self))
        };
        let (bytes, file) = blocking(estimate).await??;
        ticket.keep(target.pool.reserve_input(ticket, &target.name, bytes, false).await?, bytes);
        let ticket = ticket.clone();
        blocking(move || {
            let _ticket = ticket;
            reader::read(&file.name, &decode(file.base64.as_bytes())?)
        })
        .await?
    }
}

fn decode(base64: &[u8]) -> Result<Vec<u8>> {
    STANDARD
        .decode(base64)
        .map_err(|_| Code::InvalidRequest.because("The file is not valid base64."))
}

enum Ending {
    Whole,
    Cut,
    TooLong,
}

async fn grade(
    target: &Target,
    ticket: &Ticket,
    question: Question,
    max_tokens: Option<usize>,
    thinks: bool,
) -> Result<(Graded, Ending)> {
    let message = match &question.picture {
        Some(picture) => picture.with_question(&question.prompt)?,
        None => Message::text(Role::User, &question.prompt),
    };
    let usual = if thinks { THINKING_TOKENS } else { question.max_tokens };
    let mut request = target.request(vec![message], max_tokens.unwrap_or(usual));
    request.ticket = ticket.clone();
    request.options.enable_thinking = Some(thinks);
    request.options.max_image_side = Some(Picture::MAX_SIDE);
    let (reply, ending) = match target.ask(request).await {
        Ok(answer) if answer.summary.finish == FinishReason::Length => (answer.text, Ending::Cut),
        Ok(answer) => (answer.text, Ending::Whole),
        Err(failure) if failure.code == Code::ContextLengthExceeded => {
            (String::new(), Ending::TooLong)
        }
        Err(failure) => return Err(failure),
    };
    let Question { category, prompt, expected, .. } = question;
    let is_correct = expected.is_met_by(&reply);
    Ok((
        Graded {
            category,
            prompt,
            expected: expected.to_string(),
            reply: reply.trim().into(),
            is_correct,
        },
        ending,
    ))
}

pub(crate) async fn run(
    target: &Target,
    options: AccuracyOptions,
    reporter: Reporter<'_>,
) -> Result<Report> {
    let limit = within(
        "limit",
        options.limit,
        if options.file.is_some() { u32::MAX } else { MAX_GENERATED },
    )?;
    let (max_tokens, thinks) =
        (within("max_tokens", options.max_tokens, u32::MAX)?, options.thinks == Some(true));
    let ticket = Ticket::default().sparing();
    let (source, mut questions, mut notes) = match options.file {
        Some(file) => {
            let name = format!("{:.200}", file.name);
            let set = file.read(target, &ticket).await?;
            (format!("{name}, with {} questions", set.questions.len()), set.questions, set.notes)
        }
        None => {
            let seed = options.seed.unwrap_or(0);
            let questions = suite::generate(seed, target.info.kind == Kind::Vlm, limit);
            (format!("Generated questions, seed {seed}"), questions, Vec::new())
        }
    };
    questions.truncate(limit.unwrap_or(usize::MAX));
    let total = questions.len();
    reporter.step("Loading", 0, total);
    target.load_for_chat().await?;

    let (mut answers, mut cut, mut too_long, mut correct) = (Vec::new(), 0, 0, 0);
    reporter.step("Asking", 0, total);
    let mut graded = stream::iter(questions)
        .map(|question| grade(target, &ticket, question, max_tokens, thinks))
        .buffered(AT_ONCE);
    while let Some((answer, ending)) = graded.next().await.transpose()? {
        cut += usize::from(matches!(ending, Ending::Cut) && !answer.is_correct);
        too_long += usize::from(matches!(ending, Ending::TooLong));
        correct += usize::from(answer.is_correct);
        answers.push(answer);
        reporter.step(&format!("{correct} correct so far"), answers.len(), total);
    }
    notes.extend(
        (cut > 0).then(|| format!("Wrong replies that were cut off at the length limit: {cut}.")),
    );
    notes.extend((too_long > 0).then(|| {
        format!("Questions longer than the context window, counted as wrong: {too_long}.")
    }));
    let overall = Score { name: "Overall".into(), correct, total };
    Ok(Report::Accuracy { source, overall, categories: scores(&answers), answers, notes })
}

fn scores(answers: &[Graded]) -> Vec<Score> {
    let mut counts = std::collections::BTreeMap::<&str, (usize, usize)>::new();
    for answer in answers {
        let (correct, total) = counts.entry(&answer.category).or_default();
        *correct += usize::from(answer.is_correct);
        *total += 1;
    }
    counts
        .into_iter()
        .map(|(name, (correct, total))| Score { name: name.into(), correct, total })
        .collect()
}
