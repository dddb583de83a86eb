// Package redisstore is the store on Redis and Valkey. Each primary has a
// batcher, through which concurrent operations share round trips.
//
// Its invariants:
//   - Every operation returns by its context's deadline, whatever the client's timeouts.
//   - A failed write is reported as not applied only if no copy of it can ever run.
//   - Reads and writes go to a primary, and never to a cache or a replica.
//   - A write that must not be forgotten succeeds only when every replica that
//     could be promoted has it.
//   - A script has several keys only on a server that is proven to hold them all.
//   - The client is borrowed, and its options are never changed. No goroutine
//     outlives its work, so a store needs no closing.
package redisstore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/internal/store"
)

// DefaultPrefix starts every key unless Config says otherwise.
const DefaultPrefix = "idem:"

const (
	maxResends    = 2                     // for a stale connection and a lost reply
	redirectPause = 10 * time.Millisecond // for nodes that disagree on a slot's owner
)

// Config is a store's settings.
type Config struct {
	Prefix string
	// ReplicaAcks is the number of replicas that every write waits for. With nil,
	// the writes that must not be forgotten wait for all that the primary has.
	ReplicaAcks   *int
	AllowEviction bool
}

// Store implements store.Store on a client that it borrows.
type Store struct {
	Config
	invalid error
	single  *node    // on a standalone or Sentinel client
	cluster *cluster // on a cluster client

	// Each warning waits in warnings for an operation that has a log to put it in.
	warned   sync.Map
	warnings chan error
}

// New returns a store on client. Validate reports bad arguments.
func New(client redis.UniversalClient, config Config) *Store {
	s := &Store{Config: config, warnings: make(chan error, 8)} // room for every kind
	switch client := client.(type) {
	case *redis.Client:
		if client != nil {
			s.single = newNode(s, client)
		}
	case *redis.ClusterClient:
		if client != nil {
			s.cluster = newCluster(s, client)
		}
	case *redis.Ring:
		s.invalid = errors.New("a redis.Ring forgets claims when it moves keys off a failed shard; use a standalone, Sentinel or Cluster client")
		return s
	}
	switch {
	case s.single == nil && s.cluster == nil:
		s.invalid = fmt.Errorf("the Redis client (%T) must be a non-nil *redis.Client or *redis.ClusterClient", client)
	case config.ReplicaAcks != nil && *config.ReplicaAcks < 0:
		s.invalid = fmt.Errorf("the number of replica acknowledgements is negative (%d)", *config.ReplicaAcks)
	}
	return s
}

// Validate implements store.Validator.
func (s *Store) Validate() error { return s.invalid }

// Get implements store.Store.
func (s *Store) Get(ctx context.Context, name string) (store.Entry, error) {
	entry, _, err := s.Swap(ctx, name, nil, nil, 0)
	return entry, err
}

// Swap implements store.Store. With no value it only reads.
func (s *Store) Swap(ctx context.Context, name string, old, value []byte, ttl time.Duration) (current store.Entry, swapped bool, _ error) {
	if _, ok := ctx.Deadline(); !ok {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, store.Patience)
		defer cancel()
	}
	op, hints := spareOperations.Get().(*operation), store.HintsFrom(ctx)
	a := &op.Work
	a.key, a.old, a.value, a.millis, a.hints = s.Prefix+name, old, value, store.Millis(ttl), hints
	a.waits, op.Bytes = value != nil && (s.ReplicaAcks != nil || !hints.MayForget), len(old)+len(value)
	r, inDoubt, err := s.deliver(ctx, op)
	if s.passWarnings(hints.Warn); err == nil {
		current, swapped, *op = r.entry, r.swapped, operation{}
		spareOperations.Put(op)
		return current, swapped, nil
	}
	if !inDoubt && value != nil {
		err = fmt.Errorf("%w: %w", store.ErrNotApplied, err)
	}
	return current, false, fmt.Errorf("redis: %w", err)
}

// deliver sends op until it has an answer. The client's own resends are off,
// because they would hide whether a failed write might have been applied.
func (s *Store) deliver(ctx context.Context, op *operation) (_ *result, inDoubt bool, _ error) {
	req := &op.Work.request
	n, err := s.route(ctx, req.key)
	if err == nil {
		req.via = n.cheapest(req)
	}
	var unreplicated error
	for resends, redirects := 0, 0; err == nil; {
		r := n.do(ctx, op)
		switch {
		case r.err == nil && !r.swapped && unreplicated != nil:
			return nil, true, unreplicated // the write was applied and then replaced, which is not the same as refused
		case r.err == nil:
			return r, false, nil
		case errors.Is(r.err, store.ErrUnreplicated):
			unreplicated = r.err
		}
		inDoubt = inDoubt || r.inDoubt
		switch deadline, _ := ctx.Deadline(); {
		case ctx.Err() != nil || time.Until(deadline) <= 0: // a read can time out before the context's own timer has run
			err = r.err
		case errors.Is(r.err, errUnusual):
			req.via = req.fallback()
		case r.tooLong > 0 && op.Bytes <= store.LargeValue:
			op.Bytes += r.tooLong
		case isRedirect(r.err) && s.cluster == nil:
			err = fmt.Errorf("%w (%w)", errOneNode, r.err)
		case isRedirect(r.err):
			if redirects++; redirects > 2 {
				time.Sleep(min(redirectPause, time.Until(deadline)))
			}
			req.asking = hasPrefix(r.err, "ASK ")
			n, err = s.cluster.follow(ctx, n, r.err, req.key)
		case hasPrefix(r.err, "NOSCRIPT") && !req.needsText:
			req.needsText = true
		case r.resend && resends < maxResends:
			resends++
			req.via, req.resent, req.asking = script, true, false
			n, err = s.route(ctx, req.key)
		default:
			err = r.err
		}
	}
	return nil, inDoubt, err
}

func (s *Store) route(ctx context.Context, key string) (*node, error) {
	if err := cmp.Or(s.invalid, ctx.Err()); err != nil || s.cluster == nil {
		return s.single, err
	}
	return s.cluster.owner(ctx, key)
}

func (s *Store) reloadLayout() {
	if s.cluster != nil {
		s.cluster.client.ReloadState(context.Background())
	}
}

// warn has something logged once in the store's life.
func (s *Store) warn(warning string) {
	if _, warned := s.warned.LoadOrStore(warning, true); !warned {
		s.warnings <- errors.New(warning)
	}
}

func (s *Store) passWarnings(warn func(error)) {
	for warn != nil && len(s.warnings) > 0 {
		select {
		case warning := <-s.warnings:
			warn(warning)
		default: // another operation took it
		}
	}
}

// Check implements store.Checker.
func (s *Store) Check(ctx context.Context) error {
	return s.EachPrimary(ctx, func(ctx context.Context, client *redis.Client) error {
		// The node that will send calls must learn of the replicas now, or it would
		// not miss one that is promoted before its first call.
		if s.single != nil {
			return s.single.inspect(ctx, client)
		}
		return s.cluster.nodeOf(client).inspect(ctx, client)
	})
}

// EachPrimary calls visit for every primary, concurrently.
func (s *Store) EachPrimary(ctx context.Context, visit func(context.Context, *redis.Client) error) error {
	switch {
	case s.invalid != nil:
		return s.invalid
	case s.single != nil:
		return visit(ctx, s.single.client)
	}
	return s.cluster.eachPrimary(ctx, visit)
}

var globEscaper = strings.NewReplacer(`\`, `\\`, `*`, `\*`, `?`, `\?`, `[`, `\[`, `]`, `\]`)

// List implements store.Lister.
func (s *Store) List(ctx context.Context, visit func(names []string) error) error {
	var oneAtATime sync.Mutex
	return s.EachPrimary(ctx, func(ctx context.Context, client *redis.Client) error {
		for cursor := uint64(0); ; {
			names, next, err := client.Scan(ctx, cursor, globEscaper.Replace(s.Prefix)+"*", 1000).Result()
			if err != nil {
				return err
			}
			for i, key := range names {
				names[i] = key[len(s.Prefix):]
			}
			oneAtATime.Lock()
			err = visit(names)
			oneAtATime.Unlock()
			if cursor = next; err != nil || cursor == 0 {
				return err
			}
		}
	})
}
