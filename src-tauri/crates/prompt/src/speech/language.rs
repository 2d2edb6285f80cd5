//! The languages that Whisper knows.

/// Each one's code and name, in the order of their tokens. Only large-v3 and later have the last.
const LANGUAGES: &str = "\
    en:english, zh:chinese, de:german, es:spanish, ru:russian, ko:korean, fr:french, \
    ja:japanese, pt:portuguese, tr:turkish, pl:polish, ca:catalan, nl:dutch, ar:arabic, \
    sv:swedish, it:italian, id:indonesian, hi:hindi, fi:finnish, vi:vietnamese, he:hebrew, \
    uk:ukrainian, el:greek, ms:malay, cs:czech, ro:romanian, da:danish, hu:hungarian, ta:tamil, \
    no:norwegian, th:thai, ur:urdu, hr:croatian, bg:bulgarian, lt:lithuanian, la:latin, \
    mi:maori, ml:malayalam, cy:welsh, sk:slovak, te:telugu, fa:persian, lv:latvian, bn:bengali, \
    sr:serbian, az:azerbaijani, sl:slovenian, kn:kannada, et:estonian, mk:macedonian, br:breton, \
    eu:basque, is:icelandic, hy:armenian, ne:nepali, mn:mongolian, bs:bosnian, kk:kazakh, \
    sq:albanian, sw:swahili, gl:galician, mr:marathi, pa:punjabi, si:sinhala, km:khmer, \
    sn:shona, yo:yoruba, so:somali, af:afrikaans, oc:occitan, ka:georgian, be:belarusian, \
    tg:tajik, sd:sindhi, gu:gujarati, am:amharic, yi:yiddish, lo:lao, uz:uzbek, fo:faroese, \
    ht:haitian creole, ps:pashto, tk:turkmen, nn:nynorsk, mt:maltese, sa:sanskrit, \
    lb:luxembourgish, my:myanmar, bo:tibetan, tl:tagalog, mg:malagasy, as:assamese, tt:tatar, \
    haw:hawaiian, ln:lingala, ha:hausa, ba:bashkir, jw:javanese, su:sundanese, yue:cantonese";

/// By its place among the language tokens.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Language(pub u32);

fn all() -> impl Iterator<Item = (&'static str, &'static str)> {
    LANGUAGES.split(", ").filter_map(|entry| entry.split_once(':'))
}

impl Language {
    pub const ENGLISH: Self = Self(0);

    /// By its code or its English name. A region, as in `en-US`, is ignored.
    pub fn find(typed: &str) -> Option<Self> {
        let typed = typed.trim().split(['-', '_']).next()?.to_lowercase();
        all().position(|(code, name)| typed == code || typed == name).map(|own| Self(own as u32))
    }

    pub fn name(self) -> &'static str {
        all().nth(self.0 as usize).map_or("unknown", |(_, name)| name)
    }
}
