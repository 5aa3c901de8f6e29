//! Reads the fields and attributes of the type that a macro is applied to.

use proc_macro2::TokenStream as Tokens;
use quote::{ToTokens, format_ident, quote};
use syn::ext::IdentExt;
use syn::{Data, DeriveInput, Error, Expr, Fields, Ident, Member, Result, parse_quote};

/// A struct or an enum.
pub struct Input<'a> {
    item: &'a DeriveInput,
    variants: Vec<Variant>,
}

/// A variant of an enum, or a whole struct.
struct Variant {
    path: Tokens,
    fields: Vec<Field>,
}

pub struct Field {
    member: Member,
    /// The variable that holds a reference to the field in generated code.
    pub binding: Ident,
    /// An expression for the field's part of a parameter's name.
    pub name: Tokens,
    pub role: Role,
}

#[derive(PartialEq)]
pub enum Role {
    Child,
    Setting,
    Skip,
}

impl<'a> Input<'a> {
    /// Reads a type whose fields may carry `#[attribute(..)]`.
    pub fn parse(item: &'a DeriveInput, attribute: &str) -> Result<Input<'a>> {
        let variant = |path: Tokens, fields: &Fields| {
            let field = |(field, member)| Field::parse(field, member, fields.len(), attribute);
            Ok(Variant { path, fields: fields.iter().zip(fields.members()).map(field).collect::<Result<_>>()? })
        };
        let variants = match &item.data {
            Data::Struct(data) => vec![variant(quote!(Self), &data.fields)?],
            Data::Enum(data) => {
                let case = |syn::Variant { ident, fields, .. }: &_| variant(quote!(Self::#ident), fields);
                data.variants.iter().map(case).collect::<Result<_>>()?
            }
            Data::Union(_) => return Err(Error::new_spanned(item, "only structs and enums can hold arrays")),
        };
        Ok(Input { item, variants })
    }

    pub fn is_enum(&self) -> bool {
        matches!(self.item.data, Data::Enum(_))
    }

    /// `impl name for Type`, with `bound` on each type parameter.
    pub fn implement(&self, name: &Tokens, bound: &Tokens) -> Tokens {
        let mut generics = self.item.generics.clone();
        generics.type_params_mut().for_each(|parameter| parameter.bounds.push(parse_quote!(#bound)));
        let (parameters, arguments, where_clause) = generics.split_for_impl();
        let ident = &self.item.ident;
        quote!(#[automatically_derived] impl #parameters #name for #ident #arguments #where_clause)
    }

    /// A `match self` that runs a statement for each field that has one.
    pub fn for_fields(&self, statement: impl Fn(&Field) -> Option<Tokens>) -> Tokens {
        let arms = self.variants.iter().map(|Variant { path, fields }| {
            let with_pattern = |field @ Field { member, binding, .. }: &_| {
                statement(field).map(|statement| (quote!(#member: #binding), statement))
            };
            let (patterns, statements): (Vec<_>, Vec<_>) = fields.iter().filter_map(with_pattern).unzip();
            quote!(#path { #(#patterns,)* .. } => { #(#statements)* })
        });
        quote!(match self { #(#arms)* })
    }

    /// A `match self` that runs a statement for each field that holds arrays.
    pub fn for_children(&self, statement: impl Fn(&Field) -> Tokens) -> Tokens {
        self.for_fields(|field| (field.role == Role::Child).then(|| statement(field)))
    }
}

impl Field {
    fn parse(field: &syn::Field, member: Member, siblings: usize, attribute: &str) -> Result<Field> {
        let label = match &member {
            Member::Named(ident) => ident.unraw().to_string(),
            Member::Unnamed(_) if siblings == 1 => String::new(),
            Member::Unnamed(position) => position.index.to_string(),
        };
        let binding = format_ident!("field_{}", label.to_lowercase());
        let mut parsed = Field { member, binding, name: quote!(#label), role: Role::Child };
        for options in field.attrs.iter().filter(|attr| attr.path().is_ident(attribute)) {
            options.parse_nested_meta(|option| {
                match option.path.require_ident()?.to_string().as_str() {
                    "setting" => parsed.role = Role::Setting,
                    "skip" => parsed.role = Role::Skip,
                    "flatten" => parsed.name = quote!(""),
                    "name" => parsed.name = option.value()?.parse::<Expr>()?.into_token_stream(),
                    _ => return Err(option.error("expected `setting`, `skip`, `flatten` or `name = ..`")),
                }
                Ok(())
            })?;
        }
        Ok(parsed)
    }
}
