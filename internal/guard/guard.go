// Package guard takes one call from its request to its result. An adapter, such
// as the gRPC interceptor or ext/jobs, builds a [Request], calls [Guard.Do] and
// reads the [Result]. Streams and headers are the adapter's business.
//
// The invariants:
//
//   - A handler with a key runs only under a lease on that key.
//   - That lease is settled exactly once, even if the handler panics.
//   - A guard's reason in a result is this guard's own, never a downstream one's.
//   - Every call of Do reports exactly one event.
package guard

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"time"

	"github.com/idempotency/idempotency/internal/event"
	"github.com/idempotency/idempotency/internal/lease"
	"github.com/idempotency/idempotency/internal/policy"
	"github.com/idempotency/idempotency/internal/store"
	"github.com/idempotency/idempotency/internal/wire"
)

// Config is what options can set. Nothing changes it once New has returned.
type Config struct {
	Store        store.Store
	StoreTimeout time.Duration
	Scope        func(context.Context) (string, error)
	EarlyAnswer  bool
	// MapError, if not nil, is the service's own mapping from errors to statuses.
	MapError func(error) error
	// TraceID returns the id of a call's trace, or nil.
	TraceID  func(context.Context) []byte
	Policies policy.Cache
	Reporter event.Reporter
	// OnStart holds functions for New to call with the finished guard.
	OnStart []func(*Guard) error
}

// Option is sealed: only this module can make or apply one.
type Option interface{ apply(*Config) error }

// OptionFunc makes an Option.
type OptionFunc func(*Config) error

func (f OptionFunc) apply(c *Config) error { return f(c) }

// Guard is the state behind the public Guard.
type Guard struct {
	Config
	Leases *lease.Manager
	// inGrace counts, by method, the resumable calls that run on without a caller.
	inGrace sync.Map
}

// New applies options to the defaults, and checks the outcome.
func New[O Option](s store.Store, scope func(context.Context) (string, error), options []O) (*Guard, error) {
	switch {
	case s == nil:
		return nil, errors.New("the store is nil")
	case scope == nil:
		return nil, errors.New("the scope is nil; pass GlobalScope() if all callers may share keys")
	}
	if validator, ok := store.As[store.Validator](s); ok {
		if err := validator.Validate(); err != nil {
			return nil, err
		}
	}
	_, transactions := store.As[store.Transactional](s)
	g := &Guard{Store: s, Scope: scope, TraceID: traceParent, StoreTimeout: time.Second, Reporter: event.Reporter{Logger: slog.Default()}}
	g.Policies.Settings = policy.Settings{Methods: map[string]policy.MethodSettings{}, KeyEntry: wire.KeyEntry, NoTransactions: !transactions}
	for _, option := range options {
		if Option(option) == nil {
			return nil, errors.New("an option is nil")
		}
		if err := option.apply(&g.Config); err != nil {
			return nil, err
		}
	}
	g.Leases = lease.NewManager(s, g.StoreTimeout, &g.Reporter)
	var err error
	for method := range g.Policies.Methods {
		err = errors.Join(err, g.Policies.For(method, nil).Err)
	}
	for i := 0; err == nil && i < len(g.OnStart); i++ {
		err = g.OnStart[i](g)
	}
	return g, err
}

// Handle is embedded in the public Guard. It lets the ext packages reach the
// internal one, while users cannot.
type Handle struct{ guard *Guard }

// NewHandle wraps g.
func NewHandle(g *Guard) Handle { return Handle{g} }

func (h Handle) unwrap() *Guard { return h.guard }

// Of returns the guard behind a public one.
func Of(public interface{ unwrap() *Guard }) *Guard { return public.unwrap() }
