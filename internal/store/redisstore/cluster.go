package redisstore

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/redis/go-redis/v9"
)

// cluster gives each primary a lane of its own, so that a slow node delays
// only its own keys.
type cluster struct {
	client *redis.ClusterClient
	config Config
	// roaming carries redirected operations through the cluster client, which
	// follows MOVED and ASK.
	roaming *lane

	hasLayout atomic.Bool
	loading   chan struct{} // holds a token while the layout loads

	mu    sync.RWMutex
	lanes map[string]*lane // by address
}

func newCluster(client *redis.ClusterClient, config Config) *cluster {
	return &cluster{
		client:  client,
		config:  config,
		roaming: newLane(newNode(nil, client, config)),
		loading: make(chan struct{}, 1),
		lanes:   map[string]*lane{},
	}
}

func (c *cluster) laneFor(ctx context.Context, key string) (*lane, error) {
	if !c.hasLayout.Load() {
		if err := c.loadLayout(ctx, key); err != nil {
			return nil, err
		}
	}
	primary, err := c.client.MasterForKey(ctx, key)
	if err != nil {
		return nil, err
	}
	addr := primary.Options().Addr
	c.mu.RLock()
	l := c.lanes[addr]
	c.mu.RUnlock()
	if l != nil && l.node.client == primary {
		return l, nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if l = c.lanes[addr]; l == nil || l.node.client != primary {
		l = newLane(newNode(primary, c.client, c.config))
		c.lanes[addr] = l
	}
	return l, nil
}

// loadLayout makes the client's first lookup, the only one that touches the
// network, on another goroutine: ctx does not bound the client's reads.
func (c *cluster) loadLayout(ctx context.Context, key string) error {
	select {
	case c.loading <- struct{}{}:
	case <-ctx.Done():
		return ctx.Err()
	}
	loaded := make(chan error, 1)
	go func() {
		_, err := c.client.MasterForKey(ctx, key)
		c.hasLayout.Store(err == nil)
		<-c.loading
		loaded <- err
	}()
	select {
	case err := <-loaded:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}
