// Package idempotency stops gRPC calls from taking effect twice.
//
// A [Guard] supplies a unary server interceptor. It reads a call's key from a
// request field or from metadata, claims it in a [Store], runs the handler,
// and answers duplicates from the record. Methods are set up by the options in
// idempotency/v1/options.proto. [UnaryClientInterceptor] gives calls their keys.
//
// Under default settings, within a key's retention, for as long as the store
// keeps what it acknowledged:
//
//   - A handler runs at most once per key. It runs again only after an error
//     that says it did nothing; see [Release].
//   - An answer with [ReasonDuplicate] always means that the call succeeded.
//   - When the guard cannot know, it answers with [ReasonOutcomeUnknown].
package idempotency
