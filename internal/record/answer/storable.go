package answer

import (
	"encoding"
	"encoding/json"
	jsonv2 "encoding/json/v2"
	"fmt"
	"reflect"
	"sync"

	"google.golang.org/protobuf/proto"
)

var checkedTypes sync.Map // of reflect.Type, each of which has passed

// CheckType returns an error if a T has a part that ReadValue cannot bring back. StoreValue
// itself notices only once that part is set, which is after the step has taken effect.
func CheckType[T any]() error {
	t := reflect.TypeFor[T]()
	if _, passed := checkedTypes.Load(t); passed {
		return nil
	}
	var zero T
	if like, isMessage := any(zero).(proto.Message); isMessage {
		if !makesOwnType(like) {
			return fmt.Errorf("a %v is not a generated message; put a message in a named field, or in an Any", t)
		}
	} else if err := checkJSON(t, map[reflect.Type]bool{}); err != nil {
		return err
	}
	checkedTypes.Store(t, nil)
	return nil
}

// makesOwnType reports whether ReadValue can make a message of the same type as zero.
// It cannot for a dynamic message, or for a struct that embeds a message.
func makesOwnType(zero proto.Message) bool {
	defer func() { _ = recover() }() // either may dereference nil
	return reflect.TypeOf(zero.ProtoReflect().New().Interface()) == reflect.TypeOf(zero)
}

func checkJSON(t reflect.Type, seen map[reflect.Type]bool) error {
	switch reflect.New(t).Interface().(type) {
	case json.Marshaler, jsonv2.MarshalerTo, json.Unmarshaler, jsonv2.UnmarshalerFrom, encoding.TextUnmarshaler:
		return nil
	case encoding.TextMarshaler, encoding.TextAppender:
		if t.Kind() != reflect.String {
			return fmt.Errorf("a %v is written as text, but has no UnmarshalText", t)
		}
	}
	if seen[t] {
		return nil
	}
	switch seen[t] = true; t.Kind() {
	case reflect.Chan, reflect.Func, reflect.Complex64, reflect.Complex128, reflect.UnsafePointer:
		return cannotHold(t)
	case reflect.Interface:
		if t.NumMethod() > 0 { // nothing says which type to decode
			return cannotHold(t)
		}
	case reflect.Map:
		if !isMapKey(t.Key()) {
			return cannotHold(t)
		}
		return checkJSON(t.Elem(), seen)
	case reflect.Pointer, reflect.Slice, reflect.Array:
		return checkJSON(t.Elem(), seen)
	case reflect.Struct:
		for field := range t.Fields() {
			if field.Tag.Get("json") == "-" || !field.IsExported() && !field.Anonymous {
				continue
			}
			if err := checkJSON(field.Type, seen); err != nil {
				return err
			}
		}
		// This finds faulty tags. Unlike encoding a zero value, it calls no method of a field.
		return json.Unmarshal([]byte("{}"), reflect.New(t).Interface())
	}
	return nil
}

func cannotHold(t reflect.Type) error { return fmt.Errorf("JSON cannot hold a %v", t) }

func isMapKey(t reflect.Type) bool {
	key := reflect.New(t)
	_, isText := key.Interface().(encoding.TextUnmarshaler)
	return isText || t.Kind() == reflect.String || key.Elem().CanInt() || key.Elem().CanUint() || key.Elem().CanFloat()
}
