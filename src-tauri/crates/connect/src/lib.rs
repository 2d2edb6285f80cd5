//! What each coding agent needs in order to use Perch.
