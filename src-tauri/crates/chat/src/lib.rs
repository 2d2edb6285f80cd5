//! The window's conversations.
