//! Rust's `#[test]` gives a helper no way to skip its caller. This one does, so that a scenario
//! stays off a real GPU without its author having to think of it.

use proc_macro::{Delimiter, Group, TokenStream, TokenTree};

#[proc_macro_attribute]
pub fn test(_: TokenStream, function: TokenStream) -> TokenStream {
    let code = |text: &str| text.parse::<TokenStream>().expect("valid tokens");
    let within = |delimiter, tokens| TokenTree::from(Group::new(delimiter, tokens));
    let mut signature: Vec<_> = function.into_iter().collect();
    let mut closure = code("||");
    closure.extend(signature.pop());
    let mut body = code("::mps_shim_tests::unless_skipped");
    body.extend([within(Delimiter::Parenthesis, closure)]);
    let mut test = code("#[::core::prelude::v1::test]");
    test.extend(signature.into_iter().chain([within(Delimiter::Brace, body)]));
    test
}
