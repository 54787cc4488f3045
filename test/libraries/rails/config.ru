# frozen_string_literal: true

# A Rails app with default settings, for test_rails.rb and the benchmark. It needs DATABASE_URL.
require "rails"
require "active_record/railtie"
require "action_controller/railtie"
require "action_view/railtie"
require "async"
require "bcrypt"
require "timeout"

class Application < Rails::Application
  config.root = __dir__
  config.load_defaults Rails::VERSION::STRING.to_f
  config.eager_load = true
  config.secret_key_base = SecureRandom.hex
  config.logger = ActiveSupport::Logger.new($stderr)
  config.log_level = :error
  routes.append { %w[note pair held nested login state fan_out failure expiry sync].each { |action| get action, to: "pages##{action}" } }
end

Rails.application.initialize!

class Note < ActiveRecord::Base; end

class Current < ActiveSupport::CurrentAttributes
  attribute :user
end

class PagesController < ActionController::Base
  PASSWORD = BCrypt::Password.create("secret")
  MEMBERS = Concurrent::AtomicFixnum.new

  before_action do
    @inherited = Current.user
    Current.user = params[:user]
  end

  def note = render(json: { text: Note.find(params[:id]).text, user: Current.user, inherited: @inherited })
  def held = after_lock(0) && note
  def nested = render(partial: "level", locals: { depth: Integer(params[:depth]) })
  def login = render(json: { accepted: PASSWORD.is_password?(params[:password]) })

  def pair
    sleep(Float(params[:wait])) if params[:wait]
    render json: [Note.find(1).text, Note.find(2).text]
  end

  def state
    render json: { scheduler: Fiber.scheduler&.class&.name, isolation: ActiveSupport::IsolatedExecutionState.isolation_level,
                   thread: Thread.current.native_thread_id, members: MEMBERS.value, inherited: @inherited }
  end

  def fan_out = render(json: Fiber.group { |group| Array.new(3) { |index| member(group) { after_lock(index) } }.map(&:value) })

  def failure
    Fiber.group do |group|
      member(group) { sleep }
      member(group) { Note.find(0) }
    end
  end

  def expiry
    Timeout.timeout(0.1) { Fiber.group { |group| 2.times { member(group) { sleep } } } }
  rescue Timeout::Error
    head :gateway_timeout
  end

  def sync = render(json: Sync { |task| [Fiber.scheduler.class.name, task.async { Note.find(1).text }.wait] })

  private

  # Waits in PostgreSQL for the lock that the test holds.
  def after_lock(value) = Note.with_connection { |db| db.select_value("SELECT #{value} FROM pg_advisory_xact_lock_shared(#{Integer(params[:key])})") }

  def member(group)
    group.schedule do
      MEMBERS.increment
      Current.user = "member"
      yield
    ensure
      MEMBERS.decrement
    end
  end
end

Note.with_connection do |db|
  db.execute("CREATE TABLE IF NOT EXISTS rails_notes AS SELECT id, 'Note ' || id AS text FROM generate_series(1, 100) AS id")
end
Note.table_name = "rails_notes"
Note.primary_key = "id"

run Rails.application
