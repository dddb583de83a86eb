package redisstore

import (
	"context"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/redis/go-redis/v9"
)

// cluster gives each primary a node of its own, so that a slow one delays only
// its own keys. It follows redirects itself, because the cluster client would
// part a write from its WAIT, and might send it more than once.
type cluster struct {
	store     *Store
	client    *redis.ClusterClient
	hasLayout atomic.Bool
	nodes     sync.Map      // by address
	lookingUp chan struct{} // holds a token during a lookup
}

func newCluster(s *Store, client *redis.ClusterClient) *cluster {
	c := &cluster{store: s, client: client, lookingUp: make(chan struct{}, 1)}
	// Before Redis 7, nothing else shows a new primary that is importing its first slot.
	client.OnNewNode(func(client *redis.Client) { c.nodeOf(client) })
	return c
}

func (c *cluster) nodeAt(addr string) *node {
	found, _ := c.nodes.Load(addr)
	n, _ := found.(*node)
	return n
}

func (c *cluster) nodeOf(client *redis.Client) *node {
	n := c.nodeAt(client.Options().Addr)
	if n == nil || n.client != client {
		n = newNode(c.store, client)
		c.nodes.Store(client.Options().Addr, n)
	}
	return n
}

// owner returns the primary that the cluster's layout names for key.
func (c *cluster) owner(ctx context.Context, key string) (*node, error) {
	// Only the client's first lookup touches the network.
	if !c.hasLayout.Load() {
		if err := c.lookUp(ctx, func() error { _, err := c.client.MasterForKey(ctx, key); return err }); err != nil {
			return nil, err
		}
		c.hasLayout.Store(true)
	}
	primary, err := c.client.MasterForKey(ctx, key)
	if err != nil {
		return nil, err
	}
	return c.nodeOf(primary), nil
}

// follow returns the node that from has redirected key to.
func (c *cluster) follow(ctx context.Context, from *node, redirect error, key string) (*node, error) {
	_, addr, _ := strings.CutLast(redirect.Error(), " ")
	host, port, _ := strings.CutLast(addr, ":")      // Redis does not bracket an IPv6 address
	if host = strings.Trim(host, "[]"); host == "" { // the same host
		host, _, _ = net.SplitHostPort(from.client.Options().Addr)
	}
	addr = net.JoinHostPort(host, port)
	isKnown := func() bool { n := c.nodeAt(addr); return n != nil && n.healthy.Load() }
	var err error
	if !isKnown() {
		err = c.lookUp(ctx, func() error {
			if isKnown() {
				return nil
			}
			// A read that the client redirects makes it connect to the node.
			_ = c.client.Process(ctx, scriptFor(ctx, []*operation{{Work: attempt{request: request{key: key}}}}, false, false))
			return c.client.ForEachShard(ctx, func(_ context.Context, client *redis.Client) error { c.nodeOf(client); return nil })
		})
	}
	if n := c.nodeAt(addr); n != nil || err != nil {
		return n, err
	}
	return nil, fmt.Errorf("the client does not know the node that a redirect names: %w", redirect)
}

// lookUp runs f on another goroutine, because ctx does not bound the client's reads.
func (c *cluster) lookUp(ctx context.Context, f func() error) error {
	done := make(chan error, 1)
	select {
	case c.lookingUp <- struct{}{}:
		go func() { done <- f(); <-c.lookingUp }()
	case <-ctx.Done():
	}
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// eachPrimary leaves out a dead primary whose slots have passed to a replica,
// which Redis 7.0 goes on listing as a shard of its own.
func (c *cluster) eachPrimary(ctx context.Context, visit func(context.Context, *redis.Client) error) error {
	var replaced []string
	if c.client.Options().ClusterSlots == nil {
		for _, shard := range c.client.ClusterShards(ctx).Val() { // Redis 6.2 has none, and lists no such primary
			for _, n := range shard.Nodes {
				if len(shard.Slots) == 0 && n.Health != "online" {
					replaced = append(replaced, net.JoinHostPort(n.Endpoint, fmt.Sprint(n.Port)), net.JoinHostPort(n.Endpoint, fmt.Sprint(n.TLSPort)))
				}
			}
		}
	}
	return c.client.ForEachMaster(ctx, func(ctx context.Context, client *redis.Client) error {
		if slices.Contains(replaced, client.Options().Addr) || slices.Contains(replaced, client.NodeAddress()) {
			return nil
		}
		return visit(ctx, client)
	})
}
