package answer

import (
	"bytes"
	"encoding"
	"encoding/json"
	"fmt"
	"reflect"
	"slices"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/wrapperspb"
)

// EncodeValue gives a Go value the form of a response. A protobuf message stays
// as it is, and anything else becomes its JSON in a BytesValue.
func EncodeValue(value any) (proto.Message, error) {
	if message, ok := value.(proto.Message); ok {
		return message, nil
	}
	text, err := json.Marshal(value)
	return wrapperspb.Bytes(text), err
}

// DecodeValue is the inverse of EncodeValue.
func DecodeValue[T any](message proto.Message) (zero T, err error) {
	var value T
	_, wantsMessage := any(zero).(proto.Message)
	if same, ok := message.(T); ok && wantsMessage {
		return same, nil
	}
	text, ok := message.(*wrapperspb.BytesValue)
	if !ok || wantsMessage {
		return zero, fmt.Errorf("a stored %s is not a %T", proto.MessageName(message), zero)
	}
	if err := json.Unmarshal(text.GetValue(), &value); err != nil {
		return zero, err
	}
	return value, nil
}

// StoreValue returns a stored answer that holds a step's value, and what ReadValue makes of that.
func StoreValue[T any](value T, limit int) (_ []byte, readBack T, _ error) {
	var encodable any = value
	if _, isMessage := encodable.(proto.Message); !isMessage {
		// With a pointer, JSON finds the same methods as when it decodes. A second
		// one keeps a *T from being taken for a message.
		encodable = new(&value)
	}
	message, err := EncodeValue(encodable)
	if err != nil {
		return nil, readBack, err
	}
	stored := &Stored{ResponseType: string(proto.MessageName(message))}
	if stored.Response, err = proto.Marshal(message); err != nil || len(stored.Response) > limit {
		return nil, readBack, fmt.Errorf("it is not valid protobuf, or has over %d KiB", limit>>10)
	}
	b, _ := proto.Marshal(stored) // bytes and a name always encode
	readBack, err = ReadValue[T](stored)
	return b, readBack, err
}

// ReadValue returns the value in a stored answer, and the zero value for nil.
func ReadValue[T any](stored *Stored) (zero T, err error) {
	var message proto.Message = new(wrapperspb.BytesValue)
	if like, ok := any(zero).(proto.Message); ok {
		message = like.ProtoReflect().New().Interface()
	}
	switch {
	case stored == nil:
		return zero, nil
	case stored.GetResponseType() != string(proto.MessageName(message)):
		return zero, fmt.Errorf("a %s cannot be read as a %v", stored.GetResponseType(), reflect.TypeFor[T]())
	}
	if err := proto.Unmarshal(stored.GetResponse(), message); err != nil {
		return zero, err
	}
	return DecodeValue[T](message)
}

// WholeValue is EncodeValue, but returns nil unless all of value would come
// back. JSON drops private fields, and turns an integer in an any into a float.
func WholeValue(value any) proto.Message {
	if message, ok := value.(proto.Message); ok || value == nil {
		return message
	}
	message, err := EncodeValue(value)
	decoded := reflect.New(reflect.TypeOf(value))
	if err != nil || json.Unmarshal(message.(*wrapperspb.BytesValue).GetValue(), decoded.Interface()) != nil || !equal(reflect.ValueOf(value), decoded.Elem()) {
		return nil
	}
	return message
}

// equal is reflect.DeepEqual, except that nil equals empty, and that messages
// and opaque types, such as time.Time or big.Int, are compared by their meaning.
func equal(a, b reflect.Value) bool {
	if !a.IsValid() || !b.IsValid() || a.Type() != b.Type() {
		return !a.IsValid() && !b.IsValid()
	}
	if a.CanInterface() {
		if message, ok := a.Interface().(proto.Message); ok && a.Kind() == reflect.Pointer {
			return proto.Equal(message, b.Interface().(proto.Message))
		} else if isOpaque(a.Type()) {
			return bytes.Equal(encodeAddressable(a), encodeAddressable(b))
		}
	}
	all := true
	switch a.Kind() {
	case reflect.Pointer, reflect.Interface:
		return equal(a.Elem(), b.Elem())
	case reflect.Struct:
		for i := range a.NumField() {
			all = all && equal(a.Field(i), b.Field(i))
		}
	case reflect.Slice, reflect.Array:
		all = a.Len() == b.Len()
		for i := range a.Len() {
			all = all && equal(a.Index(i), b.Index(i))
		}
	case reflect.Map:
		all = a.Len() == b.Len()
		for key, item := range a.Seq2() {
			all = all && equal(item, b.MapIndex(key))
		}
	case reflect.Func:
		return a.IsNil()
	default:
		return a.Equal(b)
	}
	return all
}

// isOpaque reports whether a type is a struct that has no exported field, and decodes itself.
func isOpaque(t reflect.Type) bool {
	switch reflect.New(t).Interface().(type) {
	case json.Unmarshaler, encoding.TextUnmarshaler:
		return t.Kind() == reflect.Struct && !slices.ContainsFunc(reflect.VisibleFields(t), reflect.StructField.IsExported)
	}
	return false
}

// encodeAddressable encodes a copy of v, so that methods on its pointer are found.
func encodeAddressable(v reflect.Value) []byte {
	pointer := reflect.New(v.Type())
	pointer.Elem().Set(v)
	text, _ := json.Marshal(pointer.Interface())
	return text
}
