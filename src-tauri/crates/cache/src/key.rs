//! Cache keys. As in vLLM's prefix cache, a block's key hashes its tokens and its parent's key.

/// The tokens in a whole block. Only a prefix's last block may be shorter.
pub const BLOCK_TOKENS: usize = 256;
const IMAGE_BIT: u64 = 1 << 63;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(pub [u8; 32]);

impl Key {
    pub fn of(parts: &[&[u8]]) -> Self {
        let mut hasher = blake3::Hasher::new();
        for part in parts {
            hasher.update(&(part.len() as u64).to_le_bytes()).update(part);
        }
        Self(hasher.finalize().into())
    }

    /// The symbol that stands in a [`Chain`] at each position of this image. No token has this
    /// value.
    pub fn symbol(self) -> u64 {
        u64::from_le_bytes(self.0.as_chunks().0[0]) | IMAGE_BIT
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Kind {
    /// The full-attention KV cache of up to [`BLOCK_TOKENS`] tokens. Any prefix of it can be
    /// reused.
    Block,
    /// Sliding-window, convolution and recurrent state, valid only at the position where it was
    /// saved.
    Checkpoint,
    /// A vision tower's output for one view (a whole image, or one tile of it).
    Features,
    /// The hash of an image file's pixels.
    Identity,
    /// What was read from an attached file: a document's text, a picture of it, or a transcript.
    Attachment,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Label {
    pub(crate) kind: Kind,
    /// The key of the previous block, or of the model for the first. For an image entry, the key of
    /// the image.
    pub(crate) parent: Key,
    /// The symbols since the parent.
    pub(crate) symbols: Vec<u64>,
}

impl Label {
    pub fn new(kind: Kind, subject: Key) -> Self {
        Self { kind, parent: subject, symbols: Vec::new() }
    }

    pub fn key(&self) -> Key {
        Key::of(&[&self.to_bytes()])
    }

    pub(crate) fn is_prefix(&self) -> bool {
        matches!(self.kind, Kind::Block | Kind::Checkpoint)
    }

    pub(crate) fn to_bytes(&self) -> Vec<u8> {
        let symbols = self.symbols.iter().flat_map(|symbol| symbol.to_le_bytes());
        [self.kind as u8].into_iter().chain(self.parent.0).chain(symbols).collect()
    }

    pub(crate) fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (kind, rest) = bytes.split_first()?;
        let (parent, symbols) = rest.split_first_chunk()?;
        Some(Self {
            kind: *[
                Kind::Block,
                Kind::Checkpoint,
                Kind::Features,
                Kind::Identity,
                Kind::Attachment,
            ]
            .get(usize::from(*kind))?,
            parent: Key(*parent),
            symbols: symbols.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect(),
        })
    }
}

/// A sequence as the cache sees it: one *symbol* for each position, which is a token id or an
/// image's [`Key::symbol`].
#[derive(Debug, Clone)]
pub struct Chain {
    symbols: Vec<u64>,
    /// The model's key, then the key of each whole block.
    links: Vec<Key>,
}

impl Chain {
    pub fn new(model: Key, symbols: impl IntoIterator<Item = u64>) -> Self {
        let mut chain = Self { symbols: Vec::new(), links: vec![model] };
        symbols.into_iter().for_each(|symbol| chain.push(symbol));
        chain
    }

    pub fn push(&mut self, symbol: u64) {
        self.symbols.push(symbol);
        if self.symbols.len().is_multiple_of(BLOCK_TOKENS) {
            self.links.push(self.label(Kind::Block, self.symbols.len()).key());
        }
    }

    pub fn tokens(&self) -> usize {
        self.symbols.len()
    }

    pub(crate) fn model(&self) -> Key {
        self.links[0]
    }

    pub fn first(&self, tokens: usize) -> Self {
        Self {
            symbols: self.symbols[..tokens].to_vec(),
            links: self.links[..=tokens / BLOCK_TOKENS].to_vec(),
        }
    }

    /// The length of the common prefix with a prompt whose images have no keys yet.
    pub(crate) fn shared_with_tokens(&self, model: Key, tokens: &[u32]) -> usize {
        let matches =
            |&(&own, &token): &(&u64, &u32)| own == u64::from(token) || own & IMAGE_BIT != 0;
        if self.model() == model {
            self.symbols.iter().zip(tokens).take_while(matches).count()
        } else {
            0
        }
    }

    pub fn shared_with(&self, other: &Self) -> usize {
        if self.links[0] == other.links[0] {
            common_length(&self.symbols, &other.symbols)
        } else {
            0
        }
    }

    /// The label of the entry that ends after `end` symbols.
    pub(crate) fn label(&self, kind: Kind, end: usize) -> Label {
        let depth = (end - 1) / BLOCK_TOKENS;
        Label {
            kind,
            parent: self.links[depth],
            symbols: self.symbols[depth * BLOCK_TOKENS..end].to_vec(),
        }
    }

    /// Each block of the first `end` symbols, with its parent.
    pub(crate) fn blocks(&self, end: usize) -> impl Iterator<Item = (Key, &[u64])> {
        self.links.iter().copied().zip(self.symbols[..end].chunks(BLOCK_TOKENS))
    }
}

pub(crate) fn common_length(first: &[u64], second: &[u64]) -> usize {
    first.iter().zip(second).take_while(|(a, b)| a == b).count()
}
