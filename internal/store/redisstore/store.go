// Package redisstore is the store on Redis and Valkey. Concurrent operations
// share round trips: each primary has a lane that sends them in batches.
package redisstore

import (
	"bytes"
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
	// maxResends covers a stale connection and a lost reply. Longer trouble
	// is the caller's to report.
	maxResends = 2
	// reroutePause gives a cluster's new layout time to load.
	reroutePause = 10 * time.Millisecond
)

// Config is a store's settings.
type Config struct {
	Prefix        string
	ReplicaAcks   int
	AllowEviction bool
}

// Store implements store.Store on a client that it borrows.
type Store struct {
	Config
	invalid error
	single  *lane    // on a standalone or Sentinel client
	cluster *cluster // on a cluster client
}

// New returns a store on client. Validate reports bad arguments.
func New(client redis.UniversalClient, config Config) *Store {
	s := &Store{Config: config}
	switch client := client.(type) {
	case *redis.Client:
		if client != nil {
			s.single = newLane(newNode(client, nil, config))
		}
	case *redis.ClusterClient:
		if client != nil {
			s.cluster = newCluster(client, config)
		}
	case *redis.Ring:
		s.invalid = errors.New("a redis.Ring forgets claims when it moves keys off a failed shard; use a standalone, Sentinel or Cluster client")
		return s
	}
	switch {
	case s.single == nil && s.cluster == nil:
		s.invalid = fmt.Errorf("the Redis client (%T) must be a non-nil *redis.Client or *redis.ClusterClient", client)
	case config.ReplicaAcks < 0:
		s.invalid = fmt.Errorf("the number of replica acknowledgements is negative (%d)", config.ReplicaAcks)
	}
	return s
}

// Validate implements store.Validator.
func (s *Store) Validate() error { return s.invalid }

// Get implements store.Store.
func (s *Store) Get(ctx context.Context, name string) (store.Entry, error) {
	r := s.do(ctx, request{key: s.Prefix + name})
	return r.entry, r.err
}

// Swap implements store.Store.
func (s *Store) Swap(ctx context.Context, name string, old, value []byte, ttl time.Duration) (store.Entry, bool, error) {
	r := s.do(ctx, request{key: s.Prefix + name, old: old, value: value, millis: store.Millis(ttl)})
	return r.entry, r.swapped, r.err
}

// do sends req until it has an answer. The client's own resends are off,
// because they would hide whether a failed write might have been applied.
func (s *Store) do(ctx context.Context, req request) result {
	r := result{err: s.invalid}
	inDoubt, redirected := false, false
	for resends := 0; s.invalid == nil; {
		l, err := s.route(ctx, req.key, redirected)
		if err != nil {
			r.err = err
			break
		}
		if r = send(ctx, l, req); r.err == nil {
			return r
		}
		inDoubt = inDoubt || r.inDoubt
		// A read can time out before the context's own timer has run.
		if deadline, ok := ctx.Deadline(); ctx.Err() != nil || ok && time.Until(deadline) <= 0 {
			break
		}
		if s.cluster != nil && isRedirect(r.err) {
			// WAIT must share the write's connection, which following a
			// redirect does not allow.
			if redirected = s.ReplicaAcks == 0; !redirected {
				time.Sleep(reroutePause)
			}
			continue
		}
		if resends++; resends > maxResends || !r.resend {
			break
		}
		req.resent = true
	}
	if !inDoubt && req.value != nil {
		return result{err: fmt.Errorf("redis: %w: %w", store.ErrNotApplied, r.err)}
	}
	return result{err: fmt.Errorf("redis: %w", r.err)}
}

// send turns an add that the node would refuse into a read, which still
// answers a duplicate.
func send(ctx context.Context, l *lane, req request) result {
	if req.old != nil || req.value == nil || !l.node.refusesAdds() {
		return l.do(ctx, req)
	}
	r := l.do(ctx, request{key: req.key, resent: req.resent})
	if r.err == nil && (r.entry.Value == nil || bytes.Equal(r.entry.Value, req.value)) {
		return result{err: errNoReplicas, inDoubt: r.entry.Value != nil}
	}
	return result{entry: r.entry, err: r.err, resend: r.resend}
}

var errNoReplicas = errors.New("too few replicas are acknowledging writes")

func (s *Store) route(ctx context.Context, key string, redirected bool) (*lane, error) {
	switch {
	case s.single != nil:
		return s.single, nil
	case redirected:
		return s.cluster.roaming, nil
	}
	return s.cluster.laneFor(ctx, key)
}

// Check implements store.Checker.
func (s *Store) Check(ctx context.Context) error {
	return s.EachPrimary(ctx, func(ctx context.Context, client *redis.Client) error {
		_, err := checkEviction(ctx, client, s.Config)
		return err
	})
}

// EachPrimary calls visit for every primary, concurrently.
func (s *Store) EachPrimary(ctx context.Context, visit func(context.Context, *redis.Client) error) error {
	switch {
	case s.invalid != nil:
		return s.invalid
	case s.single != nil:
		return visit(ctx, s.single.node.client)
	}
	return s.cluster.client.ForEachMaster(ctx, visit)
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
