package idempotency

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/idempotency/idempotency/internal/core"
	"github.com/idempotency/idempotency/internal/policy"
	"github.com/idempotency/idempotency/internal/store"
	"github.com/idempotency/idempotency/internal/wire"
	pb "github.com/idempotency/idempotency/proto/idempotency/v1"
)

// Option is a setting of [New].
type Option func(*Guard) error

// WithMethod guards a method, such as "/orders.v1.OrderService/CreateOrder",
// whose proto you do not own. Each field set in rules replaces the same field
// of the method's annotation. Nil rules take the defaults.
func WithMethod(method string, rules *pb.MethodRules) Option {
	return func(g *Guard) error {
		return g.declare(method, func(_ string, config *policy.Config) {
			config.Rules = policy.Override(config.Rules, proto.CloneOf(rules))
		})
	}
}

// WithKeyFunc guards the given methods and finds their keys with find. Without
// methods, it finds the keys of all others, and guards any call that has one.
func WithKeyFunc(find KeyFunc, methods ...string) Option {
	return func(g *Guard) error {
		if find == nil {
			return errors.New("a KeyFunc is nil")
		}
		if len(methods) == 0 {
			g.keyFunc, g.core.Policies.OwnKeys = find, true
		}
		for _, method := range methods {
			err := g.declare(method, func(name string, config *policy.Config) {
				g.keyFuncs[name], config.OwnKeys = find, true
			})
			if err != nil {
				return err
			}
		}
		return nil
	}
}

func (g *Guard) declare(method string, change func(name string, config *policy.Config)) error {
	name, err := policy.FullMethod(method)
	if err != nil {
		return err
	}
	config := g.core.Policies.Configured[name]
	if config.Rules == nil {
		config.Rules = new(pb.MethodRules)
	}
	change(name, &config)
	g.core.Policies.Configured[name] = config
	return nil
}

// WithKeyEntry changes the key's metadata entry from "idempotency-key", the
// name that HTTP APIs use. Clients match it with [SendKeyAs].
func WithKeyEntry(entry string) Option {
	return func(g *Guard) error {
		g.core.KeyEntry = wire.EntryName(entry)
		return wire.CheckEntry(g.core.KeyEntry)
	}
}

// OnlyDeclaredMethods ignores keys sent to methods that have no rules. By
// default such a call is guarded, since its sender expects that.
func OnlyDeclaredMethods() Option {
	return func(g *Guard) error {
		g.onlyDeclared = true
		return nil
	}
}

// WithStoreTimeout bounds each store operation. The default of one second
// rides out a brief stall and still leaves a caller time to retry.
func WithStoreTimeout(timeout time.Duration) Option {
	return func(g *Guard) error {
		if g.core.StoreTimeout = timeout; timeout < time.Millisecond || timeout > time.Hour {
			return fmt.Errorf("the store timeout (%v) must be from a millisecond to an hour", timeout)
		}
		return nil
	}
}

// WithEarlyAnswer sends a handler's answer without waiting for its record,
// which saves one round trip to the store. It is off by default because a crash
// in between leaves an answered call reading as abandoned. Methods that run
// abandoned calls again always wait.
func WithEarlyAnswer() Option {
	return func(g *Guard) error {
		g.core.EarlyAnswer = true
		return nil
	}
}

// WithLogger replaces [slog.Default]. Decisions are logged at debug level, and
// trouble at most once a second for each kind and method. No line holds a key,
// a scope or a payload.
func WithLogger(logger *slog.Logger) Option {
	return func(g *Guard) error {
		if g.core.Logger = logger; logger == nil {
			return errors.New("the logger is nil")
		}
		return nil
	}
}

// Event is one decision of a guard.
type Event struct {
	// Method is the full method name, or a job's name.
	Method string
	// Outcome is one of a few fixed labels. If the handler ran: succeeded,
	// already_done, released, kept, locked (it had locks but no key), unguarded
	// or store_skipped (unguarded because the store was down).
	// If not: replayed, failure_replayed, caller_left, misconfigured,
	// or a [Reason] in lower case. In the background: renewal_failed,
	// lease_lost, write_delayed, write_landed or write_dropped.
	Outcome string
	// Record is the record's name, less the store's prefix, if there is one.
	Record string
	// Background is set for an event that is no call's answer. It has no times.
	Background bool
	// Elapsed is the whole call, handler included.
	Elapsed time.Duration
	// Waited is the time spent waiting for other calls.
	Waited time.Duration
	// StoreTime is the time spent claiming, reading and recording.
	StoreTime time.Duration
	// PendingWrites is how many records the guard has yet to write.
	PendingWrites int
}

// WithObserver calls observe for each [Event], concurrently and before the
// call returns, so it must be quick. Several observers all get every event.
func WithObserver(observe func(context.Context, Event)) Option {
	return func(g *Guard) error {
		if observe == nil {
			return errors.New("the observer is nil")
		}
		earlier := g.core.Observer
		g.core.Observer = func(ctx context.Context, event core.Event) {
			if earlier != nil {
				earlier(ctx, event)
			}
			observe(ctx, Event(event))
		}
		return nil
	}
}

func (g *Guard) configure(options []Option) error {
	c := g.core
	switch {
	case c.Store == nil:
		return errors.New("the store is nil")
	case c.Scope == nil:
		return errors.New("the scope is nil; pass GlobalScope() if all callers may share keys")
	}
	if validator, ok := c.Store.(store.Validator); ok {
		if err := validator.Validate(); err != nil {
			return err
		}
	}
	c.StoreTimeout, c.KeyEntry, c.Logger = time.Second, wire.KeyEntry, slog.Default()
	c.Policies.Configured, c.Policies.Vet, g.keyFuncs = map[string]policy.Config{}, c.Vet, map[string]KeyFunc{}
	for _, option := range options {
		if option == nil {
			return errors.New("an option is nil")
		}
		if err := option(g); err != nil {
			return err
		}
	}
	var faults []error
	for method := range c.Policies.Configured {
		faults = append(faults, c.Policies.For(method, nil).Err)
	}
	return errors.Join(faults...)
}
