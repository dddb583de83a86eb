package idempotency

import (
	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/internal/store"
	"github.com/idempotency/idempotency/internal/store/memory"
	"github.com/idempotency/idempotency/internal/store/redisstore"
)

// Store holds records by name until they expire:
//
//	Get(ctx context.Context, name string) (Entry, error)
//	Swap(ctx context.Context, name string, old, value []byte, ttl time.Duration) (current Entry, swapped bool, err error)
//
// Swap atomically stores value if name holds old (nil for nothing) or already
// holds value, and otherwise returns what it holds. A ttl rounds up to at least
// a millisecond. Both decide on the primary copy and its clock, and return by
// ctx's deadline. Package idempotencytest checks an implementation.
type Store = store.Store

// Entry is what a [Store] holds under a name: its Value (nil for nothing), its
// remaining TTL and, from Get, the store's clock as Now.
type Entry = store.Entry

// ErrNotApplied is for a [Store]'s Swap to wrap when its write will never take
// effect. After any other error the guard cleans up in the background.
var ErrNotApplied = store.ErrNotApplied

// NewRedisStore returns a store on Redis 6.2 or later, or Valkey. client may be
// for one server, Sentinel or a cluster, but not a Ring. It is borrowed: its
// options stay as they are, and the store never closes it.
func NewRedisStore(client redis.UniversalClient, options ...RedisOption) Store {
	config := redisstore.Config{Prefix: redisstore.DefaultPrefix}
	for _, option := range options {
		if option != nil {
			option(&config)
		}
	}
	return redisstore.New(client, config)
}

// NewMemoryStore returns a store for tests and single processes. It frees
// what expires, and forgets everything when the process ends.
func NewMemoryStore() Store { return memory.New() }

// RedisOption is a setting of [NewRedisStore].
type RedisOption func(*redisstore.Config)

// WithRedisPrefix replaces "idem:" at the start of every Redis key.
func WithRedisPrefix(prefix string) RedisOption {
	return func(c *redisstore.Config) { c.Prefix = prefix }
}

// WithReplicaAcks has n replicas acknowledge each claim before its handler
// starts, and each result before its answer, so that a failover does not forget
// them. With fewer replicas in reach, new calls are refused. The default is 0,
// because a Redis need not have any.
func WithReplicaAcks(n int) RedisOption {
	return func(c *redisstore.Config) { c.ReplicaAcks = n }
}

// AllowEviction lets the store work on a Redis that may evict keys. By default
// it refuses to, because an evicted record lets its call run twice.
func AllowEviction() RedisOption {
	return func(c *redisstore.Config) { c.AllowEviction = true }
}
