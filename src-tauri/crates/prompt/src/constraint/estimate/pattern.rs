//! The memory of compiling a regular expression, from one pass over its text. Parsing it would
//! itself take hundreds of times its size.

const BASE_BYTES: u64 = 16 << 10;
/// The syntax tree and the lexer's expressions, for each byte of the pattern.
const BYTES_PER_BYTE: u64 = 600;
/// A class such as `\pL` or `\w` has hundreds of ranges, and each use has its own copy.
const UNICODE_CLASS_BYTES: u64 = 64 << 10;
/// Case folding visits every character of a class, so this stands for time as well as memory.
const FOLDED_CLASS_BYTES: u64 = 1 << 20;
/// The lexer may copy the pattern once for each group and each optional item. These are per byte.
const GROUP_BYTES: u64 = 64;
const OPTIONAL_BYTES: u64 = 8;

pub(super) struct Pattern {
    pub bytes: u64,
    /// How many different sets of bytes may match at one position.
    pub branches: u64,
}

impl Pattern {
    pub fn of(text: &str) -> Self {
        let (mut classes, mut unicode_classes, mut per_byte) = (0, 0, BYTES_PER_BYTE);
        let mut rest = text.as_bytes();
        while let [first, after @ ..] = rest {
            rest = after;
            match (first, after) {
                (b'\\', [letter, after @ ..]) => {
                    unicode_classes += u64::from(b"pPwWdD".contains(letter));
                    classes += u64::from(b"pPwWdDsS".contains(letter));
                    // In `\u{41}`, the brace starts no repeat.
                    let takes_brace = b"pPuUx".contains(letter);
                    rest = after.strip_prefix(b"{").filter(|_| takes_brace).unwrap_or(after);
                }
                (b'[', _) => classes += 1,
                (b')', _) => per_byte += GROUP_BYTES,
                (b'?' | b'*' | b'{', _) => per_byte += OPTIONAL_BYTES,
                _ => {}
            }
        }
        let has_fold_flag = |group: &str| {
            let is_flag = |byte: &u8| byte.is_ascii_alphabetic() && *byte != b'P';
            group.bytes().take_while(is_flag).any(|flag| flag == b'i' || flag == b'x')
        };
        // With `x`, spaces and comments could hide an `i`.
        let folded = if text.split("(?").skip(1).any(has_fold_flag) { classes } else { 0 };
        Self {
            bytes: BASE_BYTES
                + text.len() as u64 * per_byte
                + unicode_classes * UNICODE_CLASS_BYTES
                + folded * FOLDED_CLASS_BYTES,
            branches: classes + 3,
        }
    }
}
