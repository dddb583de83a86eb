// Package core takes one call from its identity to its answer. The gRPC
// interceptor and the ext packages are adapters over it.
package core

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/internal/policy"
	"github.com/idempotency/idempotency/internal/record"
	"github.com/idempotency/idempotency/internal/store"
	"github.com/idempotency/idempotency/internal/wire"
)

// Core is the state behind a guard. Its exported fields are set before Start
// and only read after.
type Core struct {
	Store        store.Store
	StoreTimeout time.Duration
	Scope        func(context.Context) (string, error)
	Policies     policy.Cache
	KeyEntry     string
	EarlyAnswer  bool
	Logger       *slog.Logger
	Observer     func(context.Context, Event)
	Engine       *engine.Engine // set by Start

	limiter logLimiter
}

// Start makes the core ready for calls.
func (c *Core) Start() {
	c.Engine = engine.New(c.Store, c.StoreTimeout, c.reportIncident)
}

// Vet finds rules that this core's store cannot honour.
func (c *Core) Vet(p *policy.Policy) error {
	if _, joins := c.Store.(store.Transactional); p.Transactional && !joins {
		return fmt.Errorf("%s: transactional needs the PostgreSQL store", p.Method)
	}
	return nil
}

// Caller returns the scope of the call in ctx, or its refusal.
func (c *Core) Caller(ctx context.Context) (string, error) {
	scope, err := c.Scope(ctx)
	if err != nil || scope == "" {
		return "", wire.Refusal(wire.CallerUnknown, Explain("the caller is unknown", err))
	}
	return scope, nil
}

// Explain adds an error's text to a message if it was written for callers.
// Any other may hold a secret.
func Explain(message string, err error) string {
	if cause, ok := errors.AsType[wire.Cause](err); ok {
		return message + ": " + string(cause)
	}
	return message
}

// Identify returns the identity of a key under a policy.
func Identify(p *policy.Policy, kind record.Kind, scope string, key ...string) record.Identity {
	if p.Shared {
		scope = "" // which no caller has
	}
	return record.Identify(kind, scope, p.Namespace, key...)
}

// Handle is embedded in the public Guard. It lets the ext packages reach the
// core while users cannot.
type Handle struct{ core *Core }

// NewHandle wraps c.
func NewHandle(c *Core) Handle { return Handle{c} }

func (h Handle) unwrap() *Core { return h.core }

// Of returns a guard's core.
func Of(guard interface{ unwrap() *Core }) *Core { return guard.unwrap() }
